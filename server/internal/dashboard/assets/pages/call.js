// One reservation or record, and its events.

import { renderCallActions, tokenParts } from '../actions/call.js';
import { renderCallTags } from '../components/calls.js';
import { renderCard, renderColumns, renderNotice, renderPageHeading, renderProperties, renderTable } from '../components/layout.js';
import { renderLabelValue, renderLink, renderProse, renderText, renderTime, renderTimeWithDistance } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { formatExactAmount } from '../core/format.js';

/** @import { Child } from '../core/dom.js' */

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadCallPage({ id }, call) {
  const { reservation, events } = await call('get_reservation_history', { reservation_id: id });
  if (!reservation) throw new Error('The response has no reservation.');
  const { labels, metadata } = reservation;
  return {
    title: 'Call',
    content: [
      renderPageHeading(['Call ', renderCallTags(reservation)], { caption: createNode('code', reservation.reservation_id), controls: renderCallActions(reservation) }),
      reservation.unpriced && renderNotice('The cost omits a model or an item that had no price.'),
      renderColumns(
        [renderCard({ id: 'summary', title: 'Summary' }, renderSummary(reservation)), renderCard({ id: 'events', title: 'History' }, renderEvents(events))],
        [
          renderCard({ id: 'charge', title: reservation.charge ? 'Charge' : 'Estimate' }, renderCharge(reservation)),
          renderEntries('labels', 'Labels', Object.entries(labels).map(([name, value]) => [name, renderLabelValue(name, value)])),
          renderEntries('metadata', 'Metadata', Object.entries(metadata).map(([name, value]) => [name, renderText(value)])),
        ]),
    ],
  };
}

/**
 * @param {string} id
 * @param {string} title
 * @param {[string, Child][]} entries
 */
const renderEntries = (id, title, entries) => entries.length > 0 && renderCard({ id, title }, renderProperties(entries));

/** @param {Api.LedgerRow} call */
const renderSummary = (call) => renderProperties([
  ['User', renderLink('user', call.user_id)],
  ['Made', renderTimeWithDistance(call.created_at)],
  ['Expires', renderTimeWithDistance(call.expires_at)],
  ['Closed', renderTime(call.closed_at)],
  ['Caller', call.caller && renderText(call.caller)],
  ['Request id', call.request_id && renderText(call.request_id)],
  ['Requested model', call.requested_model && call.requested_model !== call.labels.model && renderText(call.requested_model)],
  ['Parent call', call.parent_id && renderLink('call', call.parent_id)],
]);

/** @param {Api.LedgerRow} call */
function renderCharge({ charge, estimated_tokens: estimatedTokens }) {
  /** @type {(entry: string[]) => [string, Child]} */
  const formatCount = ([name, count]) => [name, Number(count) > 0 && formatExactAmount(count)];
  const counts = charge ? [...tokenParts.map(([field, name]) => [name, charge[field]]), ...Object.entries(charge.token_details), ...Object.entries(charge.item_counts)] : [];
  return renderProperties([
    ['Cost', charge && createNode('b', formatExactAmount(charge.cost_nanousd, 'usd'), charge.estimated && ' (estimated)')],
    ['Tokens', charge && formatExactAmount(charge.tokens)],
    ...counts.map(formatCount),
    ['Estimated tokens', estimatedTokens && formatExactAmount(estimatedTokens)],
  ]);
}

/** @param {Api.ReservationEvent[]} events */
const renderEvents = (events) => renderTable(events, {
  getKey: (event) => `${event.at} ${event.kind}`,
  isStacked: true,
  columns: [
    { title: 'Event', render: ({ kind, reason }) => [createNode('b', kind), reason && createNode('div.muted', renderProse(reason))] },
    { title: 'By', render: ({ actor }) => (actor ? renderText(actor) : '–') },
    { title: 'When', style: 'nowrap', render: ({ at }) => renderTime(at) },
    { title: 'Tokens', style: 'number', render: ({ tokens }) => formatExactAmount(tokens) },
    { title: 'Cost', style: 'number', render: (event) => formatExactAmount(event.cost_nanousd, 'usd') },
  ],
});
