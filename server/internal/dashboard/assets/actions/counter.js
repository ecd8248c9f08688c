// The actions on one counter.

import { renderOwner } from '../components/limits.js';
import { renderText, renderTimeWithDistance } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { formatAmountInput, formatExactAmount, formatQuantity } from '../core/format.js';
import { renderLimitComparison } from './effect.js';

/**
 * @import { Action } from './dialog.js'
 * @typedef {Api.CounterStatus & {key: string, counter: Api.Counter, limit: Api.LimitStatus, reloadLimit: () => Promise<Api.LimitStatus>}} CounterContext
 */

/** @param {CounterContext} context */
const describeCounter = ({ counter, limit }) =>
  ['The limit ', createNode('b', renderText(limit.name)), ' for ', renderOwner(counter, limit.per, { hasLinks: false }), '. '];

/** @param {import('./fields.js').Form} form */
const renderUntilInput = (form) => form.values.expiry === 'until' && form.renderInput('until', 'Expires at (UTC)', { type: 'datetime-local' });

/**
 * @param {CounterContext} context
 * @returns {Action<'grant'>}
 */
export const createGrantAction = (context) => ({
  method: 'grant',
  target: context.key,
  title: 'Grant more allowance',
  description: describeCounter(context),
  successMessage: 'The allowance was granted.',
  initialValues: { expiry: 'window' },
  renderFields: (form) => [
    form.renderAmountInput('amount', 'Amount', context.limit.unit),
    context.can_credit && form.renderChoice('expiry', 'What is unused', {
      window: 'Ends with the current window', until: 'Is credit until a date', never: 'Is credit that never expires',
    }),
    renderUntilInput(form),
  ],
  buildRequest: (form, requestId) => ({
    counter: context.counter,
    request_id: requestId,
    amount: form.requireAmount('amount', context.limit.unit),
    ...(form.values.expiry === 'until' && { until: form.requireTime('until') }),
    ...(form.values.expiry === 'never' && { never_expires: true }),
  }),
  renderEffect: async ({ limit }, { until, never_expires: neverExpires }) => {
    const expiry = neverExpires ? null : until ?? limit?.resets_at;
    return [
      renderLimitComparison(await context.reloadLimit(), limit),
      createNode('p', expiry ? ['What is unused expires on ', renderTimeWithDistance(expiry), '.'] : neverExpires && 'The credit does not expire.'),
    ];
  },
});

/**
 * @param {CounterContext} context
 * @param {Api.Credit} credit
 * @returns {Action<'revoke'>}
 */
export const createRevokeAction = (context, credit) => ({
  method: 'revoke',
  target: [context.key, credit.id],
  title: 'Revoke a credit',
  description: [describeCounter(context), 'The credit is ', createNode('b', renderText(credit.id)), '.'],
  successMessage: 'The credit was revoked.',
  isDestructive: true,
  buildRequest: () => ({ counter: context.counter, id: credit.id }),
  renderEffect: async ({ limit, revoked }) => [
    renderLimitComparison(await context.reloadLimit(), limit),
    createNode('p', `The balance of ${formatQuantity(revoked, context.limit.unit, formatExactAmount)} is taken. What was spent stays spent.`),
  ],
});

/**
 * @param {CounterContext} context
 * @returns {Action<'override'>}
 */
export const createOverrideAction = (context) => ({
  method: 'override',
  target: context.key,
  title: 'Override the maximum',
  description: [describeCounter(context), 'An override replaces the maximum of the plan.'],
  successMessage: 'The maximum was changed.',
  initialValues: {
    change: context.override?.unlimited ? 'unlimited' : 'max',
    max: context.override && !context.override.unlimited ? formatAmountInput(context.override.max, context.limit.unit) : '',
    expiry: context.override?.until ? 'until' : 'never',
    until: context.override?.until?.slice(0, 16) ?? '',
  },
  renderFields: (form) => [
    form.renderChoice('change', 'Change', { max: 'Set a maximum', unlimited: 'Make it unlimited', clear: context.override !== null && 'Remove the override' }),
    form.values.change === 'max' && form.renderAmountInput('max', 'Maximum', context.limit.unit),
    form.values.change !== 'clear' && [form.renderChoice('expiry', 'It lasts', { never: 'Until it is removed', until: 'Until a date' }), renderUntilInput(form)],
  ],
  buildRequest: (form, requestId) => {
    const { change, expiry } = form.values;
    return {
      counter: context.counter,
      request_id: requestId,
      [change]: change === 'max' ? form.requireAmount('max', context.limit.unit) : true,
      ...(change !== 'clear' && expiry === 'until' && { until: form.requireTime('until') }),
    };
  },
  renderEffect: ({ changed, previous_limit: previousLimit, limit }, { until }) => [
    renderLimitComparison(previousLimit ?? context.limit, limit),
    !changed && createNode('p', 'This is already in force, so nothing changes.'),
    until && createNode('p', 'The override expires on ', renderTimeWithDistance(until), '.'),
  ],
});

/**
 * @param {CounterContext} context
 * @returns {Action<'adjust'>}
 */
export const createAdjustAction = (context) => ({
  method: 'adjust',
  target: context.key,
  title: 'Adjust the usage',
  description: [describeCounter(context), 'The bill and the open reservations stay as they are.'],
  successMessage: 'The usage was adjusted.',
  renderFields: (form) => form.renderAmountInput('used', 'Used in this window', context.limit.unit, 'The new total. Zero resets the counter.'),
  buildRequest: (form, requestId) => ({ counter: context.counter, request_id: requestId, used: form.requireAmount('used', context.limit.unit) }),
  renderEffect: async ({ limit }) => renderLimitComparison(await context.reloadLimit(), limit),
});
