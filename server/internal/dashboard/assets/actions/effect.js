// The preview of an action.

import { renderTable } from '../components/layout.js';
import { formatCapacity } from '../components/limits.js';
import { renderText } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { formatAmount, formatExactAmount, formatQuantity } from '../core/format.js';

/**
 * Rounds money to cents, and leaves counts exact.
 * @type {typeof formatAmount}
 */
const formatLegibly = (amount, unit) => (unit === 'usd' ? formatAmount : formatExactAmount)(amount, unit);

/** @param {[string, string, string][]} rows The name of a figure, its current value and its value afterwards. */
export const renderComparison = (rows) => renderTable(rows, {
  getKey: ([name]) => name,
  columns: [
    { title: 'Figure', render: ([name]) => renderText(name) },
    { title: 'Now', style: 'number wrap', render: ([, before]) => renderText(before) },
    { title: 'Afterwards', style: 'number wrap', render: ([, before, after]) => createNode(before === after ? 'span' : 'b', renderText(after)) },
  ],
});

/**
 * @param {Api.LimitStatus} before
 * @param {Api.LimitStatus | null} after Null if it depends on the plan of the next call.
 */
export function renderLimitComparison(before, after) {
  /** @type {[string, (limit: Api.LimitStatus, format: typeof formatAmount) => string][]} */
  const figures = [
    ['Maximum', (limit, format) => formatCapacity(limit, 'max', format)],
    ['Used', (limit, format) => formatQuantity(limit.used, limit.unit, format)],
    ['Left', (limit, format) => formatCapacity(limit, 'remaining', format)],
  ];
  const next = after ?? { ...before, unlimited: false, max_unknown: true };
  return renderComparison(figures.map(([name, formatFigure]) => {
    /** @param {typeof formatAmount} format */
    const showsChange = (format) => formatFigure(before, format) !== formatFigure(next, format);
    const format = showsChange(formatExactAmount) && !showsChange(formatLegibly) ? formatExactAmount : formatLegibly;
    return [name, formatFigure(before, format), formatFigure(next, format)];
  }));
}

/** @param {Api.LimitStatus[]} limits */
export const renderRemainders = (limits) => limits.length > 0 && renderTable(limits, {
  getKey: (limit) => limit.name,
  columns: [
    { title: 'Limit', render: (limit) => renderText(limit.name) },
    { title: 'Left afterwards', style: 'number', render: (limit) => formatCapacity(limit, 'remaining', formatLegibly) },
  ],
});
