// The description of an operator's change.

import { formatAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';
import { joinNodes, renderLink, renderSubject, renderText, renderTime } from './text.js';

const kindTitles = new Map(Object.entries({
  grant: 'Grant', revoke: 'Credit revoked', adjust: 'Usage adjusted', override: 'Override', refund: 'Refund', correct: 'Correction',
  void: 'Call voided', account: 'Account changed', pause: 'Pause', resume: 'Resume', policy: 'Policy applied', prune: 'History pruned',
  repair: 'Counter repaired', timezones: 'Time zones loaded',
}));

/** The details that are amounts in the unit of the change's counter. */
const amountNames = new Set(['amount', 'used', 'previous_used', 'max', 'previous_max', 'revoked']);

/** @param {Api.Change} change */
export function renderChangeTitle(change) {
  const target = renderChangeTarget(change);
  return [createNode('b', kindTitles.get(change.kind) ?? change.kind), target && [': ', target]];
}

/** @param {Api.Change} change */
function renderChangeTarget({ kind, counter, selector, reservation_id: reservationId, user, account, details }) {
  if (counter) return [renderLink('limit', counter.limit), ' for ', renderSubject(counter)];
  if (kind === 'pause' || kind === 'resume') return renderSubject(selector);
  if (reservationId) return [renderLink('call', reservationId, 'a call'), user && [' of ', renderSubject({ user })]];
  if (kind === 'policy' && details.version) return createNode('a', { href: formatAddress('policy', { version: details.version, show: 'differences' }) }, `version ${details.version}`);
  return account !== '' && renderLink('account', account);
}

/** @param {Api.Change} change */
export const renderChangeDetails = ({ kind, details, unit }) => joinNodes(Object.entries(details).map(([name, value]) => {
  // The link to a version of the policy shows its differences, and an id that the console generated means nothing to a reader.
  if ((kind === 'policy' && name !== 'forced') || (name === 'id' && value.startsWith('console-'))) return null;
  const label = `${name.replaceAll('_', ' ')} `;
  if (/^\d{4}-\d\d-\d\dT[\d:.]+(Z|[-+]\d\d:\d\d)$/.test(value) && !Number.isNaN(Date.parse(value))) return [label, renderTime(value)];
  if (name === 'cost_usd') return `cost $${value}`;
  const isAmount = unit !== '' && amountNames.has(name) && /^\d/.test(value);
  return [label, isAmount ? (unit === 'usd' ? `$${value}` : `${value} ${unit}`) : renderText(value)];
}));
