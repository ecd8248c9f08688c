// Everything about one user or one account.

import { createRemoveAccountAction, createSetAccountAction } from '../actions/account.js';
import { renderActionButton } from '../actions/dialog.js';
import { createPauseAction, renderPauses } from '../actions/pause.js';
import { listSettings, renderInvoiceAmount, renderMargin } from '../components/accounts.js';
import { renderCalls } from '../components/calls.js';
import { renderChangeDetails, renderChangeTitle } from '../components/changes.js';
import { renderChart, sumValues } from '../components/chart.js';
import { renderCounters } from '../components/counters.js';
import { renderCard, renderColumns, renderNote, renderNotice, renderPageHeading, renderProperties, renderTable } from '../components/layout.js';
import { dayMillis } from '../components/period.js';
import { renderDiagnosis, renderRefusals } from '../components/refusals.js';
import { getSpendAmount, renderLagNotice, spendUnits } from '../components/spend.js';
import { escapeInvisible, joinNodes, renderAmount, renderLink, renderProse, renderRelativeTime, renderText } from '../components/text.js';
import { formatAddress } from '../core/address.js';
import { callAdmin, ignoreError } from '../core/api.js';
import { createNode } from '../core/dom.js';
import { formatAmount, formatDate, formatQuantity } from '../core/format.js';
import { getServerTime, session } from '../core/session.js';

/**
 * @import { Child } from '../core/dom.js'
 * @import { PageLoader } from '../core/refresh.js'
 * @typedef {{user?: string, account?: string}} CustomerId
 */

const changeCount = 5;
/** The chart has a colour for this many series. */
const maxSeriesCount = 5;

/** @type {PageLoader} */
export async function loadUserPage({ id: user = '' }, call) {
  const [customer, changes] = await Promise.all([call('get_customer', { user }), call('list_changes', { user, page_size: changeCount })]);
  const accountLinks = customer.accounts.map((account) => renderLink('account', account));
  const heading = renderPageHeading(renderText(user), {
    caption: ['User', accountLinks.length > 0 && [' of the account ', joinNodes(accountLinks, ', ')]],
    controls: renderActionButton('Pause user…', createPauseAction({ user })),
  });
  return { title: escapeInvisible(user), content: [heading, renderCustomer({ user }, customer, changes)] };
}

/** @type {PageLoader} */
export async function loadAccountPage({ id: account = '' }, call) {
  const [customer, changes, settings, invoices, top] = await Promise.all([
    call('get_customer', { account }),
    call('list_changes', { account, page_size: changeCount }),
    call('get_account', { account }).then((response) => response.account, ignoreError({ status: 404 })),
    call('list_invoices', { account }).catch(ignoreError({ reason: 'NO_BILLING_LIMIT' })),
    call('top', { account, by: 'user' }),
  ]);
  const label = session.account_label;
  const unitsByLimit = new Map(Object.entries(session.account_limit_units));
  const heading = renderPageHeading(renderText(account), {
    caption: 'Account',
    controls: [
      renderActionButton('Change settings…', createSetAccountAction({ id: account, account: settings, unitsByLimit })),
      renderActionButton('Pause account…', createPauseAction(label === 'user' ? { user: account } : { labels: { [label]: account } })),
    ],
  });
  const cards = [renderSettings(settings), invoices?.invoices.map(renderInvoice), label !== 'user' && renderMembers(top)];
  return { title: escapeInvisible(account), content: [heading, renderCustomer({ account }, customer, changes, cards)] };
}

/**
 * @param {CustomerId} id
 * @param {Api.GetCustomerResponse} customer
 * @param {Api.ListChangesResponse} changes
 * @param {Child} [accountCards]
 */
function renderCustomer(id, customer, changes, accountCards) {
  const { open_reservations: openReservations, recent_calls: recentCalls, refusals } = customer;
  const isAccount = id.user === undefined;
  const isUnknown = recentCalls.length + refusals.length + customer.daily_spend.length === 0;
  return [
    renderPauses(customer.pauses),
    renderDiagnosis(customer),
    isUnknown && renderNotice('There is no recent call or refusal under this id. Ids are compared exactly, letter case included.'),
    customer.partial && renderNotice('There are too many users or sets of labels to read them all, so a list below may be incomplete.'),
    renderLagNotice(customer.behind),
    renderColumns([
      renderLimits(id, customer.counters),
      openReservations.length > 0 && renderCard({ id: 'open', title: 'Open reservations' }, renderCalls(openReservations, { hasUserColumn: isAccount, areOpen: true })),
      isAccount && [renderDailySpend(customer), renderChanges(id, changes)],
    ], [
      accountCards,
      renderCard({ id: 'refusals', title: 'Recent refusals' },
        refusals.length > 0 ? renderRefusals(refusals, { hasUser: isAccount }) : renderNote('There were none in the last 30 days.')),
      !isAccount && [renderDailySpend(customer), renderChanges(id, changes)],
    ]),
    renderCard({ id: 'calls', title: 'Recent calls' }, recentCalls.length > 0 ? renderCalls(recentCalls, { hasUserColumn: isAccount }) : renderNote('There are none.')),
  ];
}

/**
 * Lists the counters that everyone shares last and with no actions, so that helping one customer never changes them by mistake.
 * @param {CustomerId} id
 * @param {Api.CounterStatus[]} counters
 */
function renderLimits(id, counters) {
  const { own = [], shared = [] } = Object.groupBy(counters, ({ limit }) => (limit?.per.length === 0 ? 'shared' : 'own'));
  return renderCard({ id: 'limits', title: 'Limits' },
    counters.length === 0 && renderNote('None applies.'),
    own.length > 0 && renderCounters(own, async () => (await callAdmin('get_customer', id)).counters),
    shared.length > 0 && renderCounters(shared));
}

/** @param {Api.GetCustomerResponse} customer */
function renderDailySpend({ daily_spend: dailySpend, spend_start: spendStart }) {
  const title = 'Spend by model, last 30 days';
  const [unit] = spendUnits.find(([candidate]) => dailySpend.some(({ spend }) => getSpendAmount(spend, candidate) > 0)) ?? [];
  if (!unit || !spendStart) return renderCard({ id: 'daily-spend', title }, renderNote('Nothing was charged.'));
  /** @param {Api.DailySpend[]} rows */
  const sumRows = (rows) => sumValues(rows.map(({ spend }) => getSpendAmount(spend, unit)));
  const byModel = [...Map.groupBy(dailySpend, ({ model }) => model)].sort(([, a], [, b]) => sumRows(b) - sumRows(a));
  const series = byModel.filter(([model]) => model !== '').slice(0, byModel.length > maxSeriesCount ? maxSeriesCount - 1 : maxSeriesCount);
  const otherRows = byModel.filter((entry) => !series.includes(entry)).flatMap(([, rows]) => rows);
  if (otherRows.length > 0) series.push(['Other or no model', otherRows]);
  const firstDay = Date.parse(spendStart);
  const dayCount = Math.floor((getServerTime() - firstDay) / dayMillis) + 1;
  const columns = Array.from({ length: dayCount }, (_, index) => {
    const day = firstDay + index * dayMillis;
    const values = series.map(([, rows]) => sumRows(rows.filter((row) => Date.parse(row.day ?? '') === day)));
    return /** @satisfies {import('../components/chart.js').ChartColumn} */ ({
      title: formatDate(day, { weekday: 'short', day: 'numeric', month: 'short' }),
      values,
      figures: series.flatMap(([name], seriesIndex) => (values[seriesIndex] > 0 ? [[name, formatQuantity(values[seriesIndex], unit)]] : [])),
      axisLabel: index % 7 === 0 ? formatDate(day, { day: 'numeric', month: 'short' }) : undefined,
      phase: index === dayCount - 1 ? 'current' : 'past',
    });
  });
  return renderCard({ id: 'daily-spend', title, controls: createNode('small', formatQuantity(sumRows(dailySpend), unit), unit === 'usd' && ' at cost') },
    renderChart({ name: title, unit, columns, seriesNames: series.map(([name, rows]) => `${name} ${formatAmount(sumRows(rows), unit)}`) }));
}

/**
 * @param {CustomerId} id
 * @param {Api.ListChangesResponse} response
 */
const renderChanges = (id, { changes, next_page_token: nextToken }) => renderCard(
  { id: 'changes', title: 'Changes', controls: nextToken && createNode('a.muted', { href: formatAddress('changes', id) }, 'All changes') },
  changes.length === 0 ? renderNote('There are no recent ones.') : createNode('ul.rows', changes.map((change) => createNode('li', { key: JSON.stringify(change) },
    createNode('p', renderChangeTitle(change)),
    createNode('p.muted', renderChangeDetails(change)),
    change.reason && createNode('p', '“', renderProse(change.reason), '”'),
    createNode('p.muted', joinNodes([renderText(change.actor), renderRelativeTime(change.at)]))))));

/** @param {Api.Account | null} account */
const renderSettings = (account) => renderCard(
  { id: 'settings', title: 'Settings', controls: account && renderActionButton('Remove…', createRemoveAccountAction(account), 'small plain') },
  account ? renderProperties([...listSettings(account)].map(([name, value]) => [name, renderText(value)])) : renderNote('It has none, so the policy’s defaults apply.'));

/** @param {Api.Invoice} invoice */
const renderInvoice = (invoice) => renderCard({ id: 'invoice', title: 'This billing window' }, renderProperties([
  ['Price', renderInvoiceAmount(invoice, 'price')],
  ['From allowance', renderInvoiceAmount(invoice, 'allowance')],
  ['From credit', renderInvoiceAmount(invoice, 'credit')],
  ['Overage', renderInvoiceAmount(invoice, 'overage')],
  ['Cost', renderAmount(invoice.cost_nanousd, 'usd')],
  ['Margin', renderMargin(invoice)],
]));

/** @param {Api.TopResponse} top */
const renderMembers = ({ spenders, unit }) => spenders.length > 0 && renderCard({ id: 'members', title: 'Top users in this window' }, renderTable(spenders, {
  getKey: ({ value }) => value,
  columns: [
    { title: 'User', render: ({ value }) => renderLink('user', value) },
    { title: unit === 'usd' ? 'Cost' : 'Used', style: 'number', render: ({ spend }) => formatQuantity(getSpendAmount(spend, unit), unit) },
  ],
}));
