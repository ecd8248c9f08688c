// AdminService over HTTP. The key is sent in a header and never in a cookie, so another site cannot make the
// browser send it. The types in the namespace Api are generated from the OpenAPI document by `npm run lint`.

const keyStorageName = 'ration-admin-key';
const timeoutMillis = 30_000;

/**
 * @template T
 * @typedef {T extends object ? {[Field in keyof T]?: DeepPartial<T[Field]>} : T} DeepPartial
 */

/**
 * @template {keyof Api.Methods} Method
 * @typedef {DeepPartial<Api.Methods[Method]['request']>} RequestOf
 */

export const hasKey = () => sessionStorage.getItem(keyStorageName) !== null;
export const deleteKey = () => sessionStorage.removeItem(keyStorageName);

/** @param {string} secret */
export const storeKey = (secret) => sessionStorage.setItem(keyStorageName, secret);

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if Ration sent no response.
   * @param {string} [reason] The reason of the error's ErrorInfo.
   */
  constructor(message, status, reason) {
    super(message);
    this.status = status;
    this.reason = reason;
  }

  /** Whether the key is missing or unknown, or its role may not read. */
  get isKeyRejected() {
    return this.status === 401 || this.reason === 'ADMIN_KEY_REQUIRED';
  }

  /** Whether the call may have been committed even so. */
  get isOutcomeUnknown() {
    return this.status === 0 || this.status >= 499;
  }
}

/**
 * @template {keyof Api.Methods} Method
 * @param {Method} method
 * @param {RequestOf<Method>} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<Api.Methods[Method]['response']>}
 */
export async function callAdmin(method, request, signal) {
  const headers = new Headers({ 'content-type': 'application/json' });
  if (hasKey()) headers.set('authorization', `Bearer ${sessionStorage.getItem(keyStorageName)}`);
  const timeout = AbortSignal.timeout(timeoutMillis);
  let response, body;
  try {
    response = await fetch(`v1/admin/${method}`, {
      method: 'POST', headers, body: JSON.stringify(request), signal: AbortSignal.any(signal ? [signal, timeout] : [timeout]),
    });
    body = await response.json();
  } catch {
    if (timeout.aborted) throw new ApiError(`Ration did not respond within ${timeoutMillis / 1000} seconds.`, 0);
    throw new ApiError(response ? `The response (HTTP ${response.status}) is incomplete, or is not from Ration.` : 'Ration is unreachable.', 0);
  }
  if (!response.ok) throw new ApiError(body?.message ?? `The response has the HTTP status ${response.status}.`, response.status, body?.details?.[0]?.reason);
  return body;
}

/**
 * Returns the message of an exception as a sentence.
 * @param {unknown} error
 */
export const formatError = (error) => (error instanceof Error ? error.message : String(error)).replace(/(?<![.?])$/, '.');

/**
 * Returns a handler for Promise.catch that turns one expected error into null.
 * @param {{status?: number, reason?: string}} expected
 */
export const ignoreError = ({ status, reason }) => (/** @type {unknown} */ error) => {
  if (error instanceof ApiError && (reason ? error.reason === reason : error.status === status)) return null;
  throw error;
};
