// Loads the page that the address names, and loads it again every few seconds. A page is a function from
// its parameters to its content, so there is no state to keep consistent with the server.

import { readAddress } from './address.js';
import { ApiError, callAdmin, formatError } from './api.js';
import { createNode, getElement, renderChildren } from './dom.js';
import { loadSession } from './session.js';

/**
 * @import { Parameters } from './address.js'
 * @import { Child } from './dom.js'
 * @typedef {{title: string, content: Child}} View
 * @typedef {(parameters: Parameters, call: typeof callAdmin) => Promise<View>} PageLoader
 */

const refreshIntervalMillis = 5000;
/** An open console has a request in progress for at most this fraction of the time. */
const maxDutyCycle = 1 / 30;

const pageElement = getElement('#page', HTMLElement);
const failureElement = getElement('#failure', HTMLElement);

export class PageRefresher {
  #abortController = new AbortController();
  #nextRefreshAt = Infinity;
  #previousDurationMillis = 0;
  /** The fragment whose content is displayed, or null if none is. @type {string | null} */
  #displayedHash = null;
  /** When the request for the displayed content started. */
  #loadedAt = 0;
  #hasFailed = false;
  #options;

  /**
   * @param {object} options
   * @param {(page: string) => PageLoader} options.getLoader
   * @param {() => void} options.onChange Called when the session or the age of the content may have changed.
   * @param {() => void} options.onKeyAccepted
   * @param {(error: ApiError) => void} options.onKeyRejected
   * @param {(message: string) => void} options.onFailure Called with any other error of a load.
   */
  constructor(options) {
    this.#options = options;
    const tick = () => {
      options.onChange();
      if (!document.hidden && Date.now() >= this.#nextRefreshAt) this.refresh();
    };
    setInterval(tick, 1000);
    document.addEventListener('visibilitychange', tick);
  }

  /** The age of the displayed content, or null if there is none. */
  get freshness() {
    if (this.#displayedHash === null) return null;
    const ageMillis = Date.now() - this.#loadedAt;
    return { ageSeconds: ageMillis / 1000, hasFailed: this.#hasFailed, isLive: !this.#hasFailed && ageMillis < 2 * refreshIntervalMillis };
  }

  /** Cancels any load in progress, so that a slow response never replaces a newer one. */
  async refresh() {
    this.#abortController.abort();
    const { signal } = this.#abortController = new AbortController();
    const [startedAt, { hash }, { page, parameters }] = [Date.now(), location, readAddress()];
    this.#nextRefreshAt = Infinity;
    pageElement.ariaBusy = String(hash !== this.#displayedHash);
    try {
      await loadSession(signal);
      this.#options.onKeyAccepted();
      this.#options.onChange();
      const { title, content } = await this.#options.getLoader(page)(parameters, (method, request) => callAdmin(method, request, signal));
      signal.throwIfAborted();
      document.title = `${title} · Ration`;
      renderChildren(pageElement, createNode('div.page', { key: `${page} ${parameters.id}`, 'data-address': hash }, content));
      renderChildren(failureElement);
      [this.#displayedHash, this.#loadedAt, this.#hasFailed] = [hash, startedAt, false];
      this.#scheduleRefresh(Date.now() - startedAt);
    } catch (error) {
      if (signal.aborted) return;
      this.#handleFailure(error, hash, Date.now() - startedAt);
    }
    pageElement.ariaBusy = 'false';
    this.#options.onChange();
  }

  /**
   * Waits longer after two slow loads in a row. One slow load may be an accident.
   * @param {number} durationMillis
   */
  #scheduleRefresh(durationMillis) {
    this.#nextRefreshAt = Date.now() + Math.max(refreshIntervalMillis, Math.min(durationMillis, this.#previousDurationMillis) / maxDutyCycle);
    this.#previousDurationMillis = durationMillis;
  }

  /**
   * @param {unknown} error
   * @param {string} hash
   * @param {number} durationMillis
   */
  #handleFailure(error, hash, durationMillis) {
    const isKeyRejected = error instanceof ApiError && error.isKeyRejected;
    this.#hasFailed = true;
    if (isKeyRejected || hash !== this.#displayedHash) this.#displayedHash = null;
    if (isKeyRejected) {
      renderChildren(pageElement);
      renderChildren(failureElement);
      this.#options.onKeyRejected(error);
      return;
    }
    const isStale = this.#displayedHash !== null;
    if (!isStale) {
      document.title = 'Error · Ration';
      renderChildren(pageElement, createNode('div.page.empty', { key: 'failure' },
        createNode('h1', { tabindex: -1 }, 'This page could not be loaded'), createNode('a', { href: '#/' }, 'Go to the overview')));
    }
    renderChildren(failureElement, createNode('p.notice', formatError(error), isStale && ' The figures below are out of date.'));
    this.#options.onFailure(formatError(error));
    this.#scheduleRefresh(durationMillis);
  }
}

/** Asks for the current page to be loaded again now. */
export const requestRefresh = () => dispatchEvent(new Event('refreshrequested'));

export const focusHeading = () => pageElement.querySelector('h1')?.focus({ preventScroll: true });
