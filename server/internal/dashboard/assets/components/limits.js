// The status of a counter. Every figure and state is the server's: this file only chooses words for them.

import { createNode } from '../core/dom.js';
import { formatAmount, formatExactAmount, formatPercent, formatQuantity } from '../core/format.js';
import { renderBar, renderTag } from './layout.js';
import { renderLink, renderSubject, renderText, renderTimeWithDistance } from './text.js';

/** @import { Child } from '../core/dom.js' */

/** @type {Record<Api.State, 'neutral' | 'ok' | 'near' | 'exhausted'>} */
const tones = { STATE_UNSPECIFIED: 'neutral', STATE_OK: 'ok', STATE_NEAR: 'near', STATE_EXHAUSTED: 'exhausted' };

/** @param {Api.LimitStatus} limit */
export const getTone = (limit) => (limit.shadow ? 'neutral' : tones[limit.state]);

/** @param {Api.LimitStatus} limit */
export const hasMaximum = (limit) => !limit.unlimited && !limit.max_unknown;

/**
 * Formats the maximum or the remainder, which are not numbers for every counter.
 * @param {Api.LimitStatus} limit
 * @param {'max' | 'remaining'} field
 * @param {typeof formatAmount} [format]
 */
export function formatCapacity(limit, field, format = formatAmount) {
  if (hasMaximum(limit)) return formatQuantity(limit[field], limit.unit, format);
  return limit.unlimited ? 'unlimited' : 'by plan';
}

export const renderShadowTag = () => renderTag('shadow: refuses nothing');

/** @param {Api.LimitStatus} limit */
export const renderLimitName = (limit) => [createNode('b', renderLink('limit', limit.name)), limit.shadow && renderShadowTag()];

/**
 * Identifies a counter of a limit, whatever plan it was read under.
 * @param {Api.Counter | null} counter
 * @param {Api.LimitStatus | null} limit
 */
export const getCounterKey = (counter, limit) => JSON.stringify([counter?.limit, counter?.user, limit?.per.map((name) => counter?.labels[name] ?? '')]);

/**
 * Names whose counter it is. The label "plan" is left out unless the limit counts by it.
 * @param {Api.Counter | null} counter
 * @param {string[]} per
 * @param {{hasLinks?: boolean}} [options]
 */
export function renderOwner(counter, per, options) {
  const labels = Object.fromEntries(per.filter((name) => name !== 'user').map((name) => [name, counter?.labels[name] ?? '']));
  return renderSubject({ user: counter?.user, labels }, options);
}

/** @param {Api.LimitStatus} limit */
export function formatFill(limit) {
  if (!hasMaximum(limit)) return formatCapacity(limit, 'max');
  return formatPercent(Number(limit.max) === 0 ? 1 : (Number(limit.used) + Number(limit.reserved)) / Number(limit.max));
}

/** @param {Api.LimitStatus} limit */
export const renderGauge = (limit) => renderBar(...hasMaximum(limit) ? [limit.used, limit.reserved].map((amount) => Number(amount) / Number(limit.max)) : []);

/** @param {Api.LimitStatus} limit */
export function renderUsage(limit) {
  const { used, reserved, max, unit } = limit;
  const text = hasMaximum(limit) ? `${formatAmount(used, unit)} of ${formatQuantity(max, unit)}` : formatQuantity(used, unit);
  return createNode('span', { title: `${formatExactAmount(used, unit)} used, ${formatExactAmount(reserved, unit)} reserved` },
    `${text} used`, Number(reserved) > 0 && `, ${formatAmount(reserved, unit)} reserved`);
}

/** @param {Api.LimitStatus} limit */
export function formatResetVerb({ window }) {
  if (window.startsWith('refill')) return 'Full again';
  return window.startsWith('rolling') ? 'Starts to return' : 'Resets';
}

/**
 * Says when the counter's capacity returns.
 * @param {Api.LimitStatus} limit
 * @returns {Child}
 */
export function renderReset(limit) {
  if (limit.resets_at) return [`${formatResetVerb(limit)} `, renderTimeWithDistance(limit.resets_at)];
  if (limit.window === 'in-flight') return 'Returns as calls finish';
  return limit.window === 'lifetime' && 'Never resets';
}

/** @type {Record<Api.Reason, string>} */
const reasonTexts = {
  REASON_UNSPECIFIED: 'refused',
  REASON_EXHAUSTED: 'exhausted',
  REASON_HELD: 'held by open reservations',
  REASON_RATE_LIMITED: 'rate limited',
  REASON_BUSY: 'busy',
  REASON_NEVER_FITS: 'above the maximum',
  REASON_PAUSED: 'paused',
};

/** @param {{limit: string, reason: Api.Reason, shadow: boolean}} refusal */
export const renderRefusalCause = ({ limit, reason, shadow }) => (limit === '' ? createNode('b', 'A pause')
  : [createNode('b', renderText(limit)), ' ', createNode('span.muted', reasonTexts[reason]), ' ', shadow && renderShadowTag()]);
