// The key's role and the server's time. They are read again with each page, because keys can be replaced
// while the server runs.

import { callAdmin } from './api.js';

/** It is undefined until a key has been accepted. @type {Api.GetSessionResponse} */
export let session;

/** @param {AbortSignal} signal */
export async function loadSession(signal) {
  session = await callAdmin('get_session', {}, signal);
}

/** Returns the server's time at the latest load. The browser's clock may be wrong, and `ration dev --clock` has its own. */
export const getServerTime = () => Date.parse(session.now ?? '');

/**
 * Reports whether the server lets the key call a method.
 * @param {keyof Api.Methods} method
 */
export const isAllowed = (method) => session.methods.some((name) => name.toLowerCase() === method.replaceAll('_', ''));
