// Tables of reservations and records.

import { renderCallActions } from '../actions/call.js';
import { formatAmount } from '../core/format.js';
import { renderTable, renderTag } from './layout.js';
import { formatRelativeTime, renderAmount, renderLink, renderRelativeTime, renderText, renderTime } from './text.js';

/** @param {Api.LedgerRow} call */
export const renderCallTags = (call) => [
  renderTag(call.state, call.state === 'open' || call.state === 'expired' ? 'near' : 'neutral'),
  call.corrected && [' ', renderTag('corrected', 'ok')],
  call.unpriced && [' ', renderTag('no price', 'exhausted')],
];

/**
 * @param {Api.LedgerRow[]} calls
 * @param {{hasUserColumn: boolean, areOpen?: boolean}} options
 */
export const renderCalls = (calls, { hasUserColumn, areOpen = false }) => renderTable(calls, {
  getKey: (call) => call.reservation_id,
  isStacked: true,
  columns: [
    { title: 'Call', style: 'nowrap', render: (call) => renderLink('call', call.reservation_id, (areOpen ? renderRelativeTime : renderTime)(call.created_at)) },
    hasUserColumn && { title: 'User', render: (call) => renderLink('user', call.user_id) },
    { title: 'Model', render: ({ labels }) => (labels.model ? renderText(labels.model) : '–') },
    areOpen && { title: 'Expires', style: 'nowrap', render: (call) => call.expires_at && formatRelativeTime(call.expires_at) },
    areOpen && { title: 'Tokens held', style: 'number', render: (call) => formatAmount(call.estimated_tokens ?? 0) },
    areOpen && calls.some((call) => renderCallActions(call)) && { title: 'Action', style: 'number action', render: (call) => renderCallActions(call, 'small') },
    !areOpen && { title: 'State', render: renderCallTags },
    !areOpen && { title: 'Tokens', style: 'number', render: ({ charge }) => (charge ? renderAmount(charge.tokens) : '–') },
    !areOpen && { title: 'Cost', style: 'number', render: ({ charge }) => (charge ? renderAmount(charge.cost_nanousd, 'usd') : '–') },
  ],
});
