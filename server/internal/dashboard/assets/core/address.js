// The fragment of the URL holds the page and its parameters, as in "#/user?id=alice". Links and the
// browser's history therefore need no code, and no user id reaches the access log of a proxy.

/** @typedef {Record<string, string | undefined>} Parameters */

/**
 * @param {string} [hash]
 * @returns {{page: string, parameters: Parameters}}
 */
export function readAddress(hash = location.hash) {
  const [, page, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(hash) ?? [];
  const parameters = Object.fromEntries(new URLSearchParams(query));
  // The first release linked to a user as "#?user=alice".
  return page === '' && parameters.user ? { page: 'user', parameters: { id: parameters.user } } : { page, parameters };
}

/**
 * @param {string} page
 * @param {Parameters} [parameters] Those that are empty or undefined are omitted.
 */
export function formatAddress(page, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).flatMap(([name, value]) => (value ? [[name, value]] : [])));
  return `#/${page}${query.size > 0 ? `?${query}` : ''}`;
}

/**
 * Returns the current address with some parameters replaced.
 * @param {Parameters} changes
 */
export function amendAddress(changes) {
  const { page, parameters } = readAddress();
  return formatAddress(page, { ...parameters, ...changes });
}
