// The users, accounts and call that match a search.

import { renderCard, renderNote, renderPageHeading } from '../components/layout.js';
import { renderLink, renderText } from '../components/text.js';
import { formatAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadSearchPage({ query = '' }, call) {
  const matches = await call('search', { query });
  /** @type {{page: 'call' | 'account' | 'user', title: string, ids: string[], hasMore?: boolean}[]} */
  const groups = [
    { page: 'call', title: 'Call', ids: matches.reservation_id ? [matches.reservation_id] : [] },
    { page: 'account', title: 'Accounts', ids: matches.accounts, hasMore: matches.has_more_accounts },
    { page: 'user', title: 'Users', ids: matches.users, hasMore: matches.has_more_users },
  ];
  const results = groups.flatMap(({ page, ids }) => ids.map((id) => ({ page, id })));
  // The history entry is replaced, so that Back skips the search.
  if (results.length === 1 && (results[0].id === query || results[0].page === 'call')) location.replace(formatAddress(results[0].page, { id: results[0].id }));
  return {
    title: 'Search',
    content: [
      renderPageHeading(['Results for “', renderText(query), '”']),
      groups.map(({ page, title, ids, hasMore }) => ids.length > 0 && renderCard({ id: `${page}-results`, title },
        createNode('ul.results', ids.map((id) => createNode('li', { key: id }, renderLink(page, id)))),
        hasMore && renderNote('More match. Type more of the id.'))),
      results.length === 0 && renderCard({ id: 'no-results', title: 'Nothing matches' },
        renderNote('Type the start of a user’s or an account’s id, in the same letter case, or a whole reservation id.'),
        renderNote('A user who has never called is not listed. ', renderLink('user', query, 'Open this id as a user'), '.')),
    ],
  };
}
