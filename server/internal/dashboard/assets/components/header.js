// The header of every page: the search field, the navigation and the age of the figures.

import { renderActionButton } from '../actions/dialog.js';
import { createPauseAction } from '../actions/pause.js';
import { formatAddress, readAddress } from '../core/address.js';
import { callAdmin, hasKey } from '../core/api.js';
import { createNode, getElement, renderChildren } from '../core/dom.js';
import { formatDuration } from '../core/format.js';
import { requestRefresh } from '../core/refresh.js';
import { session } from '../core/session.js';
import { renderText } from './text.js';

/** @typedef {import('../core/refresh.js').PageRefresher['freshness']} Freshness */

const suggestionDelayMillis = 200;
let suggestionTimer = 0;
/** @type {string[]} */
let suggestions = [];

const renderSuggestions = () => suggestions.map((id) => createNode('option', { key: id, value: id }));

/** @param {Freshness} freshness */
export function renderHeader(freshness) {
  const brand = createNode('a.brand', { href: '#/' }, createNode('img', { src: 'assets/icon.svg', alt: '', width: 24, height: 24 }), 'Ration');
  if (!session) return createNode('div.toolbar', brand);
  const hasAccounts = session.account_label !== '';
  const titles = { '': 'Overview', accounts: hasAccounts && 'Accounts', margin: hasAccounts && 'Margin', unpriced: 'Unpriced', policy: 'Policy', changes: 'Changes' };
  const searchLabel = hasAccounts ? 'Find a user, an account or a call' : 'Find a user or a call';
  return [
    createNode('div.toolbar', brand,
      createNode('form', { id: 'search', role: 'search', onsubmit: submitSearch },
        createNode('input', {
          type: 'search', list: 'suggestions', placeholder: searchLabel, 'aria-label': searchLabel,
          autocomplete: 'off', autocapitalize: 'off', spellcheck: 'false', oninput: scheduleSuggestions,
        }),
        createNode('datalist', { id: 'suggestions' }, renderSuggestions())),
      hasKey() && [
        createNode('small', { id: 'identity' }, renderText(session.key_name), ` · ${session.role}`),
        createNode('button.plain', { id: 'sign-out', key: 'sign-out', onclick: signOut }, 'Sign out'),
      ],
      renderActionButton('Pause calls…', createPauseAction(), 'exhausted')),
    createNode('div.navigation',
      createNode('nav', { 'aria-label': 'Pages' }, Object.entries(titles).map(([page, title]) =>
        title && createNode('a', { key: page, href: formatAddress(page), 'aria-current': page === readAddress().page && 'page' }, title))),
      freshness && createNode(`button.plain.${freshness.isLive ? 'ok' : freshness.hasFailed ? 'exhausted' : 'near'}`,
        { id: 'freshness', title: 'Refresh now', onclick: requestRefresh },
        freshness.isLive ? 'Live' : `Updated ${formatDuration(freshness.ageSeconds)} ago`)),
  ];
}

const readQuery = () => getElement('#search input', HTMLInputElement).value.trim();

/** @param {Event} event */
function submitSearch(event) {
  event.preventDefault();
  clearTimeout(suggestionTimer);
  if (readQuery() !== '') location.hash = formatAddress('search', { query: readQuery() });
}

function scheduleSuggestions() {
  clearTimeout(suggestionTimer);
  suggestionTimer = setTimeout(async () => {
    const query = readQuery();
    // A failure is not shown here, because submitting the search shows it.
    const matches = query && await callAdmin('search', { query }).catch(() => null);
    if (query !== readQuery()) return;
    suggestions = matches ? [...new Set([...matches.accounts, ...matches.users])] : [];
    renderChildren(getElement('#suggestions', HTMLElement), renderSuggestions());
  }, suggestionDelayMillis);
}

function signOut() {
  sessionStorage.clear();
  location.reload();
}
