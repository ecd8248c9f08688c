// A list of counters, with their overrides and credits and the actions that each accepts.

import { createAdjustAction, createGrantAction, createOverrideAction, createRevokeAction } from '../actions/counter.js';
import { renderActionButton } from '../actions/dialog.js';
import { createNode } from '../core/dom.js';
import { formatQuantity } from '../core/format.js';
import { renderTag } from './layout.js';
import { formatCapacity, getCounterKey, getTone, hasMaximum, renderGauge, renderLimitName, renderOwner, renderReset, renderUsage } from './limits.js';
import { joinNodes, renderText, renderTime } from './text.js';

/**
 * @param {Api.CounterStatus[]} statuses
 * @param {() => Promise<Api.CounterStatus[]>} [reloadStatuses] It gives an action's preview the current figures to compare with.
 *   Without it there are no actions.
 */
export const renderCounters = (statuses, reloadStatuses) => createNode('ul.counters', statuses.map((status) => {
  const { counter, limit, override, granted } = status;
  if (!counter || !limit) return null;
  const key = getCounterKey(counter, limit);
  const reloadLimit = async () => (await reloadStatuses?.())?.find((other) => getCounterKey(other.counter, other.limit) === key)?.limit ?? limit;
  const context = { ...status, key, counter, limit, reloadLimit };
  const plan = !limit.per.includes('plan') && counter.labels.plan;
  return createNode(`li.${getTone(limit)}`, { key, 'data-limit': limit.name },
    createNode('div.line',
      createNode('span.names', renderLimitName(limit)),
      createNode('strong.remaining', formatCapacity(limit, 'remaining'), hasMaximum(limit) && ' left')),
    createNode('p.muted', joinNodes([['For ', renderOwner(counter, limit.per)], plan && ['plan ', renderText(plan)], limit.window,
      limit.display_name && ['“', renderText(limit.display_name), '”']])),
    hasMaximum(limit) && renderGauge(limit),
    createNode('div.line.wrap.muted', renderUsage(limit), createNode('span', renderReset(limit))),
    override && createNode('p.extra', { key: 'override' }, renderTag('Override', 'near'),
      createNode('span', override.unlimited ? 'Unlimited' : `A maximum of ${formatQuantity(override.max, limit.unit)}`,
        ', until ', renderTime(override.until) ?? 'it is removed')),
    Number(granted) > 0 && createNode('p.extra', { key: 'granted' }, renderTag('Grant', 'ok'), `${formatQuantity(granted, limit.unit)} for this window`),
    limit.credits.map((credit) => createNode('p.extra', { key: `credit ${credit.id}` }, renderTag('Credit', 'ok'),
      createNode('span', `${formatQuantity(credit.remaining, limit.unit)} left, `, credit.until ? ['until ', renderTime(credit.until)] : 'with no expiry',
        ' ', createNode('small', renderText(credit.id))),
      reloadStatuses && renderActionButton('Revoke…', createRevokeAction(context, credit), 'small plain'))),
    reloadStatuses && createNode('div.controls',
      status.can_grant && renderActionButton('Grant…', createGrantAction(context), 'small'),
      renderActionButton('Override…', createOverrideAction(context), 'small'),
      status.can_adjust && renderActionButton('Adjust…', createAdjustAction(context), 'small')));
}));
