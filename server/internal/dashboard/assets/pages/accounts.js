// The accounts that have settings.

import { createSetAccountAction } from '../actions/account.js';
import { renderActionButton } from '../actions/dialog.js';
import { renderCard, renderNote, renderPageHeading, renderPager, renderTable } from '../components/layout.js';
import { renderAmount, renderLink, renderText, renderTime } from '../components/text.js';

const pageSize = 50;

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadAccountsPage({ page_token: pageToken }, call) {
  const { accounts, next_page_token: nextToken } = await call('list_accounts', { page_size: pageSize, page_token: pageToken });
  const table = renderTable(accounts, {
    getKey: ({ id }) => id,
    isStacked: true,
    columns: [
      { title: 'Account', render: ({ id }) => renderLink('account', id) },
      { title: 'Plan', render: ({ plan }) => (plan ? renderText(plan) : '–') },
      { title: 'Seats', render: ({ seats }) => renderAmount(seats) },
      { title: 'Time zone', style: 'nowrap', render: ({ timezone }) => timezone || '–' },
      { title: 'Renews', style: 'nowrap', render: ({ windows }) => renderTime(windows[0]?.end ?? null) ?? '–' },
    ],
  });
  return {
    title: 'Accounts',
    content: [
      renderPageHeading('Accounts', { caption: 'The customers that have a plan or other settings.', controls: renderActionButton('Add an account…', createSetAccountAction({})) }),
      renderCard({ id: 'accounts', title: 'By id' }, accounts.length > 0 ? table : renderNote('There are none.'), renderPager('page_token', pageToken, nextToken)),
    ],
  };
}
