// Who changed what.

import { renderChangeDetails, renderChangeTitle } from '../components/changes.js';
import { renderCard, renderNote, renderPageHeading, renderPager, renderTable } from '../components/layout.js';
import { renderLink, renderProse, renderText, renderTime } from '../components/text.js';
import { createNode } from '../core/dom.js';

const pageSize = 50;
/** A filtered list can have empty pages, and this many are read in search of one that is not. */
const maxRequestCount = 5;

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadChangesPage({ user, account, page_token: pageToken }, call) {
  /** @type {Api.Change[]} */
  let changes = [];
  let nextToken = pageToken ?? '';
  for (let requestCount = 0; requestCount < maxRequestCount; requestCount++) {
    ({ changes, next_page_token: nextToken } = await call('list_changes', { user, account, page_size: pageSize, page_token: nextToken }));
    if (changes.length > 0 || nextToken === '') break;
  }
  const filter = user ? [' that name the user ', renderLink('user', user)] : account && [' that name the account ', renderLink('account', account)];
  const table = renderTable(changes, {
    getKey: (change) => JSON.stringify(change),
    isStacked: true,
    columns: [
      { title: 'Change', render: (change) => [renderChangeTitle(change), createNode('div.muted', renderChangeDetails(change))] },
      { title: 'Reason', style: 'prose', render: ({ reason }) => (reason ? renderProse(reason) : '–') },
      { title: 'By', render: ({ actor }) => renderText(actor) },
      { title: 'When', style: 'nowrap', render: ({ at }) => renderTime(at) },
    ],
  });
  return {
    title: 'Changes',
    content: [
      renderPageHeading('Changes', { caption: ['The changes', filter, ', from the console, the commands and the API.'] }),
      renderCard({ id: 'changes', title: 'Newest first' },
        changes.length > 0 ? table : renderNote(nextToken ? 'This page has none; the next may.' : 'There are none.'),
        renderPager('page_token', pageToken, nextToken)),
    ],
  };
}
