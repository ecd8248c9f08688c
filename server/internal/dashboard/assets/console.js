// The entry point. It maps addresses to pages, and connects the header and the sign-in dialog to them.

import { closeActionDialog } from './actions/dialog.js';
import { renderHeader } from './components/header.js';
import { renderNote, renderPageHeading } from './components/layout.js';
import { readAddress } from './core/address.js';
import { deleteKey, hasKey, storeKey } from './core/api.js';
import { getElement, ignoreStrayClicks, renderChildren } from './core/dom.js';
import { focusHeading, PageRefresher } from './core/refresh.js';
import { loadAccountsPage } from './pages/accounts.js';
import { loadCallPage } from './pages/call.js';
import { loadChangesPage } from './pages/changes.js';
import { loadAccountPage, loadUserPage } from './pages/customer.js';
import { loadLimitPage } from './pages/limit.js';
import { loadMarginPage } from './pages/margin.js';
import { loadOverviewPage } from './pages/overview.js';
import { loadPolicyPage } from './pages/policy.js';
import { loadSearchPage } from './pages/search.js';
import { loadUnpricedPage } from './pages/unpriced.js';

/** @import { PageLoader } from './core/refresh.js' */

/** @type {Map<string, PageLoader>} */
const loaders = new Map([
  ['', loadOverviewPage],
  ['search', loadSearchPage],
  ['user', loadUserPage],
  ['account', loadAccountPage],
  ['call', loadCallPage],
  ['limit', loadLimitPage],
  ['accounts', loadAccountsPage],
  ['margin', loadMarginPage],
  ['unpriced', loadUnpricedPage],
  ['policy', loadPolicyPage],
  ['changes', loadChangesPage],
]);

/** @type {PageLoader} */
const loadMissingPage = async () => ({ title: 'No such page', content: [renderPageHeading('No such page'), renderNote('The address names no page of the console.')] });

const headerElement = getElement('#header', HTMLElement);
const signInDialog = getElement('#sign-in', HTMLDialogElement);
const keyInput = getElement('#sign-in input', HTMLInputElement);

const refresher = new PageRefresher({
  getLoader: (page) => loaders.get(page) ?? loadMissingPage,
  onChange: () => renderChildren(headerElement, renderHeader(refresher.freshness)),
  onKeyRejected: (error) => {
    const problem = error.status === 401 ? 'This server does not know that key.' : 'That is a caller key. The console needs a viewer, billing or admin key.';
    askForKey(hasKey() ? problem : '');
  },
  onKeyAccepted: () => {
    keyInput.value = '';
    signInDialog.close();
  },
  onFailure: (message) => renderChildren(getElement('#sign-in .error', HTMLElement), message),
});

/**
 * Opens the sign-in dialog above any other, which therefore keeps what was typed in it.
 * @param {string} problem
 */
function askForKey(problem) {
  deleteKey();
  renderChildren(getElement('#sign-in .error', HTMLElement), problem);
  if (!signInDialog.open) signInDialog.showModal();
  keyInput.select();
}

signInDialog.addEventListener('cancel', (event) => event.preventDefault()); // Safari ignores the attribute closedby.
signInDialog.addEventListener('submit', (event) => {
  event.preventDefault();
  const secret = keyInput.value.trim();
  if (!/^[!-~]+$/.test(secret)) {
    askForKey('A key has only ASCII letters, digits and punctuation.');
    return;
  }
  storeKey(secret);
  refresher.refresh();
});

// The browser restores the scroll position of a history entry once the handler has rendered its page.
navigation.addEventListener('navigate', (event) => {
  if (!event.destination.sameDocument) return;
  const [from, to] = [readAddress(), readAddress(new URL(event.destination.url).hash)];
  const isSamePage = from.page === to.page && ['id', 'query', 'page_token'].every((name) => from.parameters[name] === to.parameters[name]);
  event.intercept({
    focusReset: 'manual',
    scroll: isSamePage ? 'manual' : 'after-transition',
    handler: async () => {
      closeActionDialog();
      await refresher.refresh();
      if (!isSamePage && !event.signal.aborted) focusHeading();
    },
  });
});

addEventListener('refreshrequested', () => refresher.refresh());
ignoreStrayClicks();
refresher.refresh();
