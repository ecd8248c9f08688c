// The charges and refusals of a day or a month, and the budgets, alerts and pauses as they are now.

import { renderPauses } from '../actions/pause.js';
import { renderChart } from '../components/chart.js';
import { renderBar, renderCard, renderColumns, renderNote, renderNotice, renderPageHeading, renderSegments, renderTable } from '../components/layout.js';
import { formatFill, formatResetVerb, getTone, renderGauge, renderLimitName, renderOwner, renderRefusalCause, renderUsage } from '../components/limits.js';
import { renderFirstCallStep, renderPolicyStep } from '../components/onboarding.js';
import { formatDay, Period } from '../components/period.js';
import { getSpendAmount, renderLagNotice, spendUnits } from '../components/spend.js';
import { joinNodes, renderAmount, renderLabelValue, renderRelativeTime, renderSubject, renderText, renderTime } from '../components/text.js';
import { amendAddress, formatAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';
import { formatAmount, formatDate, formatExactAmount, formatPercent, formatQuantity, formatTimeOfDay } from '../core/format.js';
import { getServerTime } from '../core/session.js';

const metrics = [...spendUnits, ['refusals', 'Refused calls']];

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadOverviewPage(parameters, call) {
  const period = new Period(parameters);
  const { by = 'user', metric } = parameters;
  const [overview, top] = await Promise.all([
    call('get_overview', period.request),
    call('top', { ...period.request, by, unit: spendUnits.find(([unit]) => unit === metric)?.[0] }),
  ]);
  return {
    title: overview.pauses.length > 0 ? 'Paused' : 'Overview',
    content: [
      renderPauses(overview.pauses),
      renderPageHeading([period.title, ' ', createNode('small', 'UTC')], { controls: period.renderControls() }),
      renderLagNotice(overview.behind),
      overview.pruned_before && renderNotice('The history before ', renderTime(overview.pruned_before), ' was pruned, so the figures of this period may be incomplete.'),
      renderColumns(
        [renderSpend(overview, period, metric), renderSpenders(top, parameters), renderRefusals(overview.refusals)],
        [renderBudgets(overview.budgets), renderAlerts(overview.alerts)]),
    ],
  };
}

/**
 * @param {Api.GetOverviewResponse} overview
 * @param {Period} period
 * @param {string} [requestedMetric]
 */
function renderSpend(overview, period, requestedMetric) {
  /** @param {string} metric */
  const getTotal = (metric) => (metric === 'refusals' ? Number(overview.refused_calls) : getSpendAmount(overview.total, metric));
  const firstWithData = metrics.find(([metric]) => getTotal(metric) > 0);
  const [chosenMetric, chosenName] = metrics.find(([metric]) => metric === requestedMetric) ?? firstWithData ?? metrics[0];
  const previousName = period.isDay ? 'the day before' : `in ${formatDate(period.start - 1, { month: 'long' })}`;
  /** @param {string} metric */
  const formatRemark = (metric) => {
    if (metric === 'usd' && getTotal('usd') === 0 && getTotal('requests') > 0) return 'No call had a price';
    const previous = metric === 'refusals' ? 0 : getSpendAmount(overview.previous, metric);
    return previous > 0 && `${formatAmount(previous, metric)} ${previousName}`;
  };
  return createNode('section.card', { id: 'spend', key: 'spend', 'aria-label': 'Spend over time' },
    createNode('div.totals', metrics.map(([metric, name]) =>
      createNode('a', { href: amendAddress({ metric }), 'aria-current': metric === chosenMetric, class: metric === 'refusals' && 'exhausted' },
        createNode('span.name', name), createNode('strong', renderAmount(getTotal(metric), metric)), createNode('small', formatRemark(metric))))),
    firstWithData
      ? createNode('div', { key: 'chart', class: chosenMetric === 'refusals' && 'exhausted' },
        renderChart({ name: chosenName, unit: chosenMetric, columns: listColumns(overview.points, period, chosenMetric) }))
      : renderEmptyPeriod(overview));
}

/** @param {Api.GetOverviewResponse} overview */
function renderEmptyPeriod(overview) {
  if (!overview.has_policy) return renderPolicyStep();
  if (!overview.has_traffic && !overview.pruned_before) return renderFirstCallStep();
  return createNode('div.empty', createNode('h2', overview.pruned_before ? 'No figures are kept for this period' : 'Nothing was charged in this period'));
}

/**
 * @param {Api.Point[]} points
 * @param {Period} period
 * @param {string} chosenMetric
 * @returns {import('../components/chart.js').ChartColumn[]}
 */
function listColumns(points, { isDay, start: periodStart, end: periodEnd }, chosenMetric) {
  const now = getServerTime();
  const stepMillis = (periodEnd - periodStart) / points.length;
  return points.map((point, index) => {
    const start = periodStart + index * stepMillis;
    /** @param {string} metric */
    const getValue = (metric) => (metric === 'refusals' ? Number(point.refusals) : getSpendAmount(point.spend, metric));
    const axisLabel = isDay ? formatTimeOfDay(start) : formatDate(start, { day: 'numeric', month: 'short' });
    return {
      title: isDay ? `${axisLabel} to ${formatTimeOfDay(start + stepMillis)}` : formatDate(start, { weekday: 'short', day: 'numeric', month: 'short' }),
      values: [getValue(chosenMetric)],
      figures: metrics.map(([metric, name]) => [name, formatAmount(getValue(metric), metric)]),
      axisLabel: index % (isDay ? 6 : 7) === 0 ? axisLabel : undefined,
      href: isDay ? undefined : amendAddress({ window: 'day', at: formatDay(start) }),
      phase: start > now ? 'future' : start + stepMillis > now ? 'current' : 'past',
    };
  });
}

/**
 * @param {Api.TopResponse} top
 * @param {import('../core/address.js').Parameters} parameters
 */
function renderSpenders({ spenders, total, unit, by, labels, unpriced }, { window, at }) {
  const choices = [...new Set(['user', ...labels, by])].map((name) =>
    ({ label: renderText(name), changes: { by: name === 'user' ? undefined : name }, isCurrent: name === by }));
  /** @type {(spend: Api.Spend | null, whole: Api.Spend | null) => number} */
  const getFraction = (spend, whole) => getSpendAmount(spend, unit) / getSpendAmount(whole, unit) || 0;
  const table = renderTable(spenders, {
    getKey: ({ value }) => value,
    columns: [
      { title: by === 'user' ? 'User' : 'Value', render: ({ value }) => renderLabelValue(by, value) },
      { title: 'Share of all', style: 'share optional', render: ({ spend }) => [formatPercent(getFraction(spend, total)), renderBar(getFraction(spend, spenders[0].spend))] },
      ...spendUnits.map(([columnUnit, title]) => (columnUnit === unit || getSpendAmount(total, columnUnit) > 0) && {
        title,
        style: columnUnit === unit ? 'number ranked' : 'number optional',
        render: (/** @type {Api.Spender} */ { spend }) => renderAmount(getSpendAmount(spend, columnUnit), columnUnit),
      }),
    ],
  });
  return renderCard({ id: 'spenders', title: 'Top spenders', controls: choices.length > 1 && renderSegments('Rank by', choices) },
    spenders.length > 0 ? table : renderNote('Users are ranked here, and so are the values of any label, such as model or tenant.'),
    unpriced.length > 0 && renderNote('The spend omits ', createNode('a', { href: formatAddress('unpriced', { window, at }) }, 'usage that had no price'), '.'));
}

/** @param {Api.Budget[]} budgets */
const renderBudgets = (budgets) => renderCard({ id: 'budgets', title: 'Budgets', controls: createNode('small', 'now') },
  budgets.length === 0 ? renderNote('Each limit of the policy has a gauge here.') : createNode('ul.rows', budgets.map(renderBudget)));

/** @param {Api.Budget} budget */
const renderBudget = ({ limit, counter, counters, exhausted, partial }) => limit && createNode(`li.${getTone(limit)}`, { key: limit.name },
  createNode('div.line', createNode('span.names', renderLimitName(limit)), createNode('strong.remaining', formatFill(limit))),
  renderGauge(limit),
  createNode('div.line.wrap.muted', renderUsage(limit),
    createNode('span', limit.resets_at ? [`${formatResetVerb(limit)} `, renderRelativeTime(limit.resets_at)] : limit.window)),
  limit.per.length > 0 && createNode('div.line.muted', counters === 0 ? `Per ${limit.per.join(' and ')}; none has used it yet` : [
    createNode('span', 'Fullest: ', renderOwner(counter, limit.per)),
    createNode('span', `${formatExactAmount(exhausted)} of ${partial ? 'the first ' : ''}${formatExactAmount(counters)} full`),
  ]));

/** @param {Api.RefusalCount[]} refusals */
const renderRefusals = (refusals) => renderCard({ id: 'refusals', title: 'Refusals by limit' },
  refusals.length === 0 ? renderNote('Nobody was refused in this period.') : createNode('ul.rows.ranking', refusals.map((refusal) =>
    createNode(`li.${refusal.shadow ? 'neutral' : 'exhausted'}`, { key: `${refusal.limit} ${refusal.reason} ${refusal.shadow}` },
      createNode('div.line', createNode('span', renderRefusalCause(refusal)), createNode('strong', renderAmount(refusal.count))),
      renderBar(Number(refusal.count) / Number(refusals[0].count))))),
  refusals.length > 1 && renderNote('A call that several limits refused counts under each.'));

/**
 * Groups the alerts by limit, in an order that new alerts do not change. The budgets that everyone shares come first.
 * @param {Api.FiredAlert[]} alerts
 */
function renderAlerts(alerts) {
  const groups = [...Map.groupBy(alerts, (alert) => alert.limit).values()]
    .sort(([a], [b]) => Number(a.subject !== '') - Number(b.subject !== '') || a.limit.localeCompare(b.limit));
  return renderCard({ id: 'alerts', title: 'Recent alerts' },
    alerts.length === 0 && renderNote('None has fired. To be told before a budget runs out, give it ', createNode('code', 'alert_at: [80%, 100%]'), '.'),
    groups.map((group) => createNode('div.alert-group', { key: group[0].limit },
      createNode('h3', renderText(group[0].limit)),
      createNode('ul.alerts', { tabindex: 0, 'aria-label': `Alerts of ${group[0].limit}` }, group.map(renderAlert)))));
}

/** @param {Api.FiredAlert} alert */
const renderAlert = ({ at, subject, counter, threshold, used, max, unit }) =>
  createNode(`li.${threshold >= 100 ? 'exhausted' : 'near'}`, { key: `${at} ${threshold} ${subject}` },
    createNode('div', `${threshold}% for `, renderSubject(counter)),
    createNode('div.muted', joinNodes([`${formatAmount(used, unit)} of ${formatQuantity(max, unit)}`, renderRelativeTime(at)])));
