// An account's settings and its invoices.

import { createNode } from '../core/dom.js';
import { formatAmount, formatDateTime, formatExactAmount, formatPercent, formatQuantity } from '../core/format.js';
import { renderAmount } from './text.js';

/**
 * Returns the names and values of an account's settings, as text.
 * @param {Api.Account | null} account
 * @returns {Map<string, string>}
 */
export function listSettings(account) {
  const settings = new Map([
    ['Plan', account?.plan || 'None'],
    ['Seats', formatExactAmount(account?.seats ?? 1)],
    ['Billing anchor', account?.billing_anchor.replace('T', ' ') || 'The calendar'],
    ['Time zone', account?.timezone || 'The policy’s'],
  ]);
  for (const { limit, max, unlimited, unit } of account?.maximums ?? []) {
    settings.set(`Maximum of ${limit}`, unlimited ? 'Unlimited' : formatQuantity(max, unit, formatExactAmount));
  }
  for (const { window, start, end, next_end: nextEnd } of account?.windows ?? []) {
    if (!start || !end || !nextEnd) continue;
    settings.set(`This ${window}`, `${formatDateTime(start)} to ${formatDateTime(end)}`);
    settings.set(`Next ${window}`, `To ${formatDateTime(nextEnd)}`);
  }
  return settings;
}

/**
 * @param {Api.Invoice} invoice
 * @param {'price' | 'allowance' | 'credit' | 'overage'} field
 */
export const renderInvoiceAmount = (invoice, field) => (invoice.unit === 'usd' ? renderAmount(invoice[field], 'usd') : formatQuantity(invoice[field], invoice.unit));

/** @param {Api.Invoice} invoice */
export function renderMargin({ margin_nanousd: margin, price }) {
  if (margin === undefined) return '–';
  return createNode('span', { class: Number(margin) < 0 && 'negative', title: formatExactAmount(margin, 'usd') },
    createNode('b', formatAmount(margin, 'usd')), Number(price) > 0 && ` (${formatPercent(Number(margin) / Number(price))})`);
}
