// The actions on one reservation or record.

import { renderNotice } from '../components/layout.js';
import { renderSubject, renderText } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { formatExactAmount } from '../core/format.js';
import { renderActionButton } from './dialog.js';
import { renderComparison, renderRemainders } from './effect.js';

/**
 * @import { Action } from './dialog.js'
 * @import { Form } from './fields.js'
 */

/** @type {['input_tokens' | 'output_tokens' | 'cache_read_tokens' | 'cache_write_tokens', string][]} */
export const tokenParts = [
  ['input_tokens', 'Input tokens'], ['output_tokens', 'Output tokens'], ['cache_read_tokens', 'Cache read tokens'], ['cache_write_tokens', 'Cache write tokens'],
];

/** @param {Api.LedgerRow} call */
const describeCall = (call) => ['The call ', createNode('code', call.reservation_id), ' of ', renderSubject({ user: call.user_id }, { hasLinks: false }), '. '];

/**
 * Returns the button for what can be done to a call in its state.
 * @param {Api.LedgerRow} call
 * @param {string} [style]
 */
export function renderCallActions(call, style) {
  if (call.state === 'open' || call.state === 'expired') return renderActionButton('Refund…', createRefundAction(call), style);
  return (call.state === 'settled' || call.corrected) && renderActionButton('Correct…', createCorrectAction(call), style);
}

/**
 * @param {Api.LedgerRow} call
 * @returns {Action<'refund_reservation'>}
 */
const createRefundAction = (call) => ({
  method: 'refund_reservation',
  target: call.reservation_id,
  title: 'Refund a reservation',
  description: [describeCall(call), 'If it is still running, its usage can no longer be settled.'],
  successMessage: 'The reservation was refunded.',
  buildRequest: () => ({ reservation_id: call.reservation_id }),
  renderEffect: ({ limits }) => [createNode('p', 'The reservation is closed, and nothing is charged.'), renderRemainders(limits)],
});

/**
 * Returns a number field for each quantity of a charge. A correction replaces the whole usage, so the
 * form has all of them: one that it left out would become zero.
 * @param {Api.Usage | null} charge
 * @returns {{name: string, label: string, value: string}[]}
 */
function listQuantities(charge) {
  if (!charge) return [];
  const hasParts = tokenParts.some(([name]) => Number(charge[name]) > 0) || Number(charge.tokens) === 0;
  /** @type {(field: string, counts: Record<string, string>) => {name: string, label: string, value: string}[]} */
  const listCounts = (field, counts) => Object.entries(counts).map(([key, value]) => ({ name: `${field}.${key}`, label: key, value }));
  // The ledger's token counts include those of the additional models, and a request's exclude them.
  /** @type {(total: string, getPart: (model: Api.ModelUsage) => string | undefined) => string} */
  const subtractModels = (total, getPart) => String(charge.additional_models.reduce((rest, model) => rest - BigInt(getPart(model) ?? 0), BigInt(total)));
  const details = Object.entries(charge.token_details).map(([kind, total]) => [kind, subtractModels(total, (model) => model.token_details[kind])]);
  return [
    ...hasParts
      ? tokenParts.map(([name, label]) => ({ name, label, value: subtractModels(charge[name], (model) => model[name]) }))
      : [{ name: 'tokens', label: 'Tokens', value: charge.tokens }],
    ...listCounts('token_details', Object.fromEntries(details)),
    ...listCounts('item_counts', charge.item_counts),
  ];
}

/**
 * @param {Form} form
 * @param {Api.LedgerRow} call
 */
function readUsage(form, { charge, labels, requested_model: requestedModel }) {
  const counts = listQuantities(charge).map(({ name }) => [name, form.requireAmount(name)]);
  /** @param {string} prefix */
  const selectCounts = (prefix) => Object.fromEntries(counts.flatMap(([name, value]) => (name.startsWith(prefix) ? [[name.slice(prefix.length), value]] : [])));
  return {
    ...Object.fromEntries(counts.filter(([name]) => !name.includes('.'))),
    token_details: selectCounts('token_details.'),
    item_counts: selectCounts('item_counts.'),
    additional_models: charge?.additional_models,
    model: labels.model === requestedModel ? undefined : labels.model,
    service_tier: labels.service_tier,
    ...(form.readText('cost') !== '' && { cost_nanousd: form.requireAmount('cost', 'usd') }),
  };
}

/**
 * @param {Api.LedgerRow} call
 * @returns {Action<'correct'>}
 */
const createCorrectAction = (call) => ({
  method: 'correct',
  target: call.reservation_id,
  title: 'Correct a call',
  description: [describeCall(call), 'The original charge stays in its history.'],
  successMessage: 'The call was corrected.',
  initialValues: { change: 'usage', ...Object.fromEntries(listQuantities(call.charge).map(({ name, value }) => [name, value])) },
  renderFields: (form) => [
    form.renderChoice('change', 'Correction', { usage: 'Replace the usage', void: 'Void the call: charge nothing' }),
    form.values.change === 'usage' && [
      createNode('div.field-grid', listQuantities(call.charge).map(({ name, label }) => form.renderInput(name, label, { inputmode: 'numeric' }))),
      call.charge?.additional_models.map(({ model }) => createNode('p.muted', 'The further tokens of ', renderText(model), ' stay as they are.')),
      form.renderAmountInput('cost', 'Cost', 'usd', 'Leave it empty to use the prices that the call had.'),
    ],
  ],
  buildRequest: (form, requestId) => ({
    reservation_id: call.reservation_id,
    request_id: requestId,
    ...(form.values.change === 'void' ? { void: true } : { usage: readUsage(form, call) }),
  }),
  renderEffect: ({ reservation, limits }) => [
    renderComparison([
      ['Tokens', formatExactAmount(call.charge?.tokens ?? 0), formatExactAmount(reservation?.charge?.tokens ?? 0)],
      ['Cost', formatExactAmount(call.charge?.cost_nanousd ?? 0, 'usd'), formatExactAmount(reservation?.charge?.cost_nanousd ?? 0, 'usd')],
    ]),
    reservation?.unpriced && renderNotice('The new cost omits a model or an item that has no price.'),
    renderRemainders(limits),
  ],
});
