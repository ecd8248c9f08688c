// The actions on an account's settings.

import { listSettings } from '../components/accounts.js';
import { renderText } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { formatAmountInput } from '../core/format.js';
import { renderComparison } from './effect.js';

/**
 * @import { Action } from './dialog.js'
 * @import { Form } from './fields.js'
 */

/** @param {string} id */
const describeAccount = (id) => ['The account ', createNode('b', renderText(id)), '. '];

/**
 * Shows the settings that differ.
 * @param {Api.Account | null} previous
 * @param {Api.Account | null} next
 */
function renderSettingsComparison(previous, next) {
  const [before, after] = [listSettings(previous), listSettings(next)];
  const names = [...new Set([...before.keys(), ...after.keys()])].filter((name) => before.get(name) !== after.get(name));
  return names.length > 0 && renderComparison(names.map((name) => [name, before.get(name) ?? 'Default', after.get(name) ?? 'Default']));
}

/**
 * @param {Form} form
 * @param {string} limit
 * @param {string} unit
 */
function readMaximum(form, limit, unit) {
  const text = form.readText(`max.${limit}`);
  if (text === '') return { limit, clear: true };
  return text.toLowerCase() === 'unlimited' ? { limit, unlimited: true } : { limit, max: form.requireAmount(`max.${limit}`, unit) };
}

/**
 * The request has only the fields that were edited, so it does not undo another operator's change to the others.
 * @param {object} context
 * @param {string} [context.id] If it is absent, the form asks for it.
 * @param {Api.Account | null} [context.account]
 * @param {Map<string, string>} [context.unitsByLimit] The limits for which the account may have a maximum.
 * @returns {Action<'set_account'>}
 */
export function createSetAccountAction({ id, account = null, unitsByLimit = new Map() }) {
  /** @type {Record<string, string>} */
  const initialValues = {
    plan: account?.plan ?? '', seats: account?.seats ?? '1', billing_anchor: account?.billing_anchor ?? '', timezone: account?.timezone ?? '', windows: 'keep',
    ...Object.fromEntries(account?.maximums.map(({ limit, max, unlimited, unit }) => [`max.${limit}`, unlimited ? 'unlimited' : formatAmountInput(max, unit)]) ?? []),
  };
  return {
    method: 'set_account',
    target: id ?? null,
    title: id === undefined ? 'Add an account' : 'Change the account',
    description: [id !== undefined && describeAccount(id), 'The change is in force at once.'],
    successMessage: 'The account was saved.',
    initialValues,
    renderFields: (form) => [
      id === undefined && form.renderInput('account', 'Account id'),
      createNode('div.field-grid',
        form.renderInput('plan', 'Plan'),
        form.renderInput('seats', 'Seats', { inputmode: 'numeric' }),
        form.renderInput('billing_anchor', 'Billing anchor', { hint: 'Such as 2026-03-15T14:02' }),
        form.renderInput('timezone', 'Time zone', { hint: 'Such as America/New_York' })),
      [...unitsByLimit].map(([limit, unit]) =>
        form.renderInput(`max.${limit}`, `Maximum of ${limit} (${unit === 'usd' ? 'dollars' : unit})`, { hint: 'A number, “unlimited”, or empty for the plan’s.' })),
      account !== null && account.windows.length > 0 && form.renderChoice('windows', 'Current billing windows', { keep: 'Keep them', reset: 'End them now, and open empty ones' }),
    ],
    buildRequest: (form, requestId) => {
      /** @param {string} name */
      const isEdited = (name) => form.readText(name) !== (initialValues[name] ?? '');
      return {
        account: id ?? form.requireText('account'),
        request_id: requestId,
        ...Object.fromEntries(['plan', 'billing_anchor', 'timezone'].filter(isEdited).map((name) => [name, form.readText(name)])),
        ...(isEdited('seats') && { seats: form.requireAmount('seats') }),
        maximums: [...unitsByLimit].filter(([limit]) => isEdited(`max.${limit}`)).map(([limit, unit]) => readMaximum(form, limit, unit)),
        reset_window: form.values.windows === 'reset',
      };
    },
    renderEffect: ({ previous, account: next, changed }) => [
      !previous && createNode('p', 'The account is created.'),
      previous && id === undefined && createNode('p', 'This account exists already.'),
      changed ? renderSettingsComparison(previous, next) : createNode('p', 'It already has these settings, so nothing changes.'),
    ],
  };
}

/**
 * @param {Api.Account} account
 * @returns {Action<'remove_account'>}
 */
export const createRemoveAccountAction = (account) => ({
  method: 'remove_account',
  target: account.id,
  title: 'Remove the account’s settings',
  description: [describeAccount(account.id), 'Its calls and its history stay.'],
  successMessage: 'The account’s settings were removed.',
  isDestructive: true,
  buildRequest: (_, requestId) => ({ account: account.id, request_id: requestId }),
  renderEffect: ({ removed }) => (removed ? renderSettingsComparison(account, null) || createNode('p', 'The account is removed.') : createNode('p', 'It has none, so nothing changes.')),
});
