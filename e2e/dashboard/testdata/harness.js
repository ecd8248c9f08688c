// Runs in each document before the console's scripts. It stops the page's clock, lets a test interfere with
// requests, and finds controls by their text, as a user does.

(() => {
  // The query carries the key to sign in with. It is removed, so that a reload does not sign in again.
  if (location.search) {
    const key = new URLSearchParams(location.search).get('key');
    sessionStorage.clear();
    if (key) sessionStorage.setItem('ration-admin-key', key);
    history.replaceState(null, '', location.pathname + location.hash);
  }

  let now = Date.now();
  const intervalCallbacks = [];
  Date.now = () => now;
  window.setInterval = (callback) => intervalCallbacks.push(callback);

  const sendRequest = window.fetch;
  const faults = new Map();
  const heldResponses = [];
  const requests = [];
  let activeRequestCount = 0;

  window.fetch = async (url, options) => {
    const [method, body] = [url.split('/').at(-1), JSON.parse(options.body)];
    const name = body.dry_run ? `${method} dry_run` : method;
    const fault = faults.get(name);
    faults.delete(name);
    requests.push(name);
    activeRequestCount++;
    try {
      if (fault === 'lose request') throw new TypeError('Failed to fetch');
      if (fault === 'bad gateway') return new Response('<h1>Bad Gateway</h1>', { status: 502 });
      const response = await sendRequest(url, options);
      const text = await response.text();
      if (fault === 'lose response') throw new TypeError('Failed to fetch');
      if (fault === 'hold response') await new Promise((resolve) => heldResponses.push(resolve));
      return { ok: response.ok, status: response.status, json: async () => JSON.parse(text) };
    } finally {
      activeRequestCount--;
    }
  };

  const violations = [];
  addEventListener('securitypolicyviolation', (event) => violations.push(`${event.violatedDirective} ${event.blockedURI}`));

  const readText = (element) => element.innerText.replace(/\s+/g, ' ').trim();
  const listVisible = (scope, selector) => [...document.querySelectorAll(scope)]
    .flatMap((root) => [...root.querySelectorAll(selector)]).filter((element) => element.checkVisibility());

  window.harness = {
    violations,

    /** Forgets the previous test, and reports whether the document is signed in to this server with this key. */
    reset(url, key) {
      faults.clear();
      requests.length = 0;
      return location.href.startsWith(url) && sessionStorage.getItem('ration-admin-key') === key && heldResponses.length === 0;
    },

    injectFault: (name, fault) => faults.set(name, fault),
    countRequests: (name) => requests.filter((request) => request === name).length,
    countHeldResponses: () => heldResponses.length,
    releaseResponses: () => heldResponses.splice(0).forEach((resolve) => resolve()),
    isIdle: () => activeRequestCount === 0,
    advanceClock(milliseconds) {
      now += milliseconds;
      intervalCallbacks.forEach((callback) => callback());
    },
    readText: (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility()).map(readText).join(' | '),

    /** Scrolls to the control with this text, and returns its center as JSON, or "" if there is none. */
    locateControl(scope, text) {
      const control = listVisible(scope, 'a, button, label').find((element) => (element.ariaLabel ?? readText(element)).startsWith(text));
      control?.scrollIntoView({ block: 'center' });
      const box = control?.getClientRects()[0];
      return box ? JSON.stringify([box.x + box.width / 2, box.y + box.height / 2]) : '';
    },

    findInput: (label) => listVisible('dialog[open]', 'label').find((element) => readText(element).startsWith(label))?.control,

    /** Lists the elements that are wider than the viewport, or whose text is cut off with no way to scroll to it. */
    listOverflows: () => listVisible('html', 'body, nav, dialog, .card, .notice, .line, td').filter((element) =>
      element.scrollWidth > element.clientWidth + 1 || element.getBoundingClientRect().right > innerWidth + 1)
      .map((element) => `${element.tagName}.${element.className}#${element.id}`).join(' '),

    async listAxeViolations(options) {
      const results = await window.axe.run(document.querySelector('dialog[open]') ?? document, { resultTypes: ['violations'], preload: false, ...options });
      return results.violations.flatMap(({ id, nodes }) => nodes.slice(0, 3).map((node) => `${id}: ${node.target}: ${node.failureSummary}`)).join('\n');
    },
  };
})();
