// Cost, price and margin by account.

import { renderInvoiceAmount, renderMargin } from '../components/accounts.js';
import { renderCard, renderNote, renderPageHeading, renderPager, renderTable } from '../components/layout.js';
import { Period } from '../components/period.js';
import { renderAmount, renderLink, renderText } from '../components/text.js';
import { ignoreError } from '../core/api.js';
import { formatDate } from '../core/format.js';

const pageSize = 50;

/** @param {string | null} time */
const formatShortDate = (time) => time && formatDate(time, { day: 'numeric', month: 'short' });

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadMarginPage({ at, page_token: pageToken }, call) {
  const period = new Period({ at });
  const ended = period.isCurrent ? undefined : { since: new Date(period.start).toISOString(), until: new Date(period.end).toISOString() };
  const response = await call('list_invoices', { ended, page_size: pageSize, page_token: pageToken }).catch(ignoreError({ reason: 'NO_BILLING_LIMIT' }));
  if (!response) return { title: 'Margin', content: [renderPageHeading('Margin by account'), renderNote('The policy has no limit with a billing window, so there are no invoices.')] };
  const table = renderTable(response.invoices, {
    getKey: (invoice) => `${invoice.window_start} ${invoice.account}`,
    isStacked: true,
    columns: [
      { title: 'Account', render: ({ account }) => renderLink('account', account) },
      { title: 'Window', style: 'nowrap', render: (invoice) => `${formatShortDate(invoice.window_start)} to ${formatShortDate(invoice.window_end)}` },
      { title: 'Allowance', style: 'number optional', render: (invoice) => renderInvoiceAmount(invoice, 'allowance') },
      { title: 'Credit', style: 'number optional', render: (invoice) => renderInvoiceAmount(invoice, 'credit') },
      { title: 'Overage', style: 'number optional', render: (invoice) => renderInvoiceAmount(invoice, 'overage') },
      { title: 'Price', style: 'number', render: (invoice) => renderInvoiceAmount(invoice, 'price') },
      { title: 'Cost', style: 'number', render: (invoice) => renderAmount(invoice.cost_nanousd, 'usd') },
      { title: 'Margin', style: 'number', render: renderMargin },
    ],
  });
  const caption = ['The price is what the limit ', renderText(response.limit), ' counted, with its markup. The cost is yours.'];
  return {
    title: 'Margin',
    content: [
      renderPageHeading('Margin by account', { caption, controls: period.renderSteps() }),
      renderCard({ id: 'margin', title: ended ? `Billing windows that ended in ${period.title}` : 'Current billing windows' },
        response.invoices.length > 0 ? table : renderNote(response.next_page_token ? 'This page has none; the next may.' : 'No account was charged in one.'),
        renderPager('page_token', pageToken, response.next_page_token)),
    ],
  };
}
