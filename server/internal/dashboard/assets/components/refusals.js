// Why a user or an account was refused.

import { createNode } from '../core/dom.js';
import { formatExactAmount, formatQuantity } from '../core/format.js';
import { getServerTime } from '../core/session.js';
import { formatCapacity, getCounterKey, hasMaximum, renderOwner, renderRefusalCause, renderReset } from './limits.js';
import { joinNodes, renderLink, renderRelativeTime, renderSubject, renderText, renderTime, renderTimeWithDistance } from './text.js';

/** A refusal that is older than this, and whose wait is over, is no longer an answer to "why am I blocked?". */
const maxDiagnosisAgeMillis = 3_600_000;

/** @param {Api.Refusal} refusal */
const isWaiting = (refusal) => refusal.retry_at !== null && Date.parse(refusal.retry_at) > getServerTime();

/** @param {Api.Refusal} refusal */
function formatFigures({ cost, used, reserved, max, unit, reason }) {
  const [request, maximum] = [cost, max].map((amount) => formatQuantity(amount, unit, formatExactAmount));
  if (reason === 'REASON_NEVER_FITS') return `It asked for ${request}, and the maximum was ${maximum}.`;
  const held = Number(reserved) > 0 ? ` and ${formatExactAmount(reserved, unit)} reserved` : '';
  return `It asked for ${request}, with ${formatExactAmount(used, unit)} used${held} of ${maximum}.`;
}

/**
 * Says what the counter that refused has left now, which a grant or an override may have changed.
 * @param {Api.Refusal} refusal
 * @param {Api.CounterStatus[]} counters
 */
function formatCurrentRemainder(refusal, counters) {
  const { limit } = counters.find((status) => status.limit && getCounterKey(status.counter, status.limit) === getCounterKey(refusal.counter, status.limit)) ?? {};
  return limit && (hasMaximum(limit) ? `The counter now has ${formatCapacity(limit, 'remaining')} left.` : limit.unlimited && 'The counter is now unlimited.');
}

/**
 * Answers "why am I blocked?" with the counters that have nothing left, and then with the limits that refused
 * the latest refused call, since a call can be too large for a counter that has something left.
 * @param {Api.GetCustomerResponse} customer
 */
export function renderDiagnosis({ counters, refusals }) {
  const exhausted = counters.flatMap(({ counter, limit }) => (limit?.state === 'STATE_EXHAUSTED' && !limit.shadow ? [{ counter, limit }] : []));
  const enforced = refusals.filter(({ limit, shadow }) => limit !== '' && !shadow);
  const latest = enforced.filter((refusal) => refusal.at === enforced[0].at && !exhausted.some(({ limit }) => limit.name === refusal.limit) &&
    (isWaiting(refusal) || getServerTime() - Date.parse(refusal.at ?? '') < maxDiagnosisAgeMillis));
  return exhausted.length + latest.length > 0 && createNode('ul.diagnosis', { key: 'diagnosis', 'aria-label': 'Causes of refusals' },
    exhausted.map(({ counter, limit }) => createNode('li.notice.exhausted',
      createNode('strong', 'Nothing is left'), ' of ', createNode('b', renderText(limit.name)), ' for ', renderOwner(counter, limit.per), '. ',
      renderReset(limit) && [renderReset(limit), '.'])),
    latest.map((refusal) => createNode('li.notice',
      createNode('p', createNode('strong', 'A call was refused'), ' ', renderRelativeTime(refusal.at), ' by ', createNode('b', renderText(refusal.limit)),
        ' for ', renderSubject(refusal.counter), '. ', isWaiting(refusal) && ['It was told to retry on ', renderTimeWithDistance(refusal.retry_at), '.']),
      createNode('p.muted', formatFigures(refusal), ' ', formatCurrentRemainder(refusal, counters)))));
}

/**
 * @param {Api.Refusal[]} refusals
 * @param {{hasUser: boolean}} options
 */
export const renderRefusals = (refusals, { hasUser }) => createNode('ul.rows', refusals.map((refusal) =>
  createNode('li', { key: JSON.stringify([refusal.at, refusal.user, refusal.limit, refusal.reason]) },
    createNode('div.line', createNode('span', renderRefusalCause(refusal)), createNode('small', renderRelativeTime(refusal.at))),
    createNode('p.muted', joinNodes([
      [formatQuantity(refusal.count, 'calls'), hasUser && [' of ', renderLink('user', refusal.user)]],
      refusal.counter && ['the counter of ', renderSubject(refusal.counter)],
    ])),
    refusal.limit && createNode('p.muted', formatFigures(refusal), refusal.retry_at && [' Retry from ', renderTime(refusal.retry_at), '.']))));
