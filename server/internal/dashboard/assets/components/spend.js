// The measures of a sum of charges.

import { formatDuration } from '../core/format.js';
import { renderNotice } from './layout.js';

/** @typedef {'usd' | 'tokens' | 'requests'} SpendUnit */

/** @type {[SpendUnit, string][]} */
export const spendUnits = [['usd', 'Spend'], ['tokens', 'Tokens'], ['requests', 'Requests']];

/**
 * @param {Api.Spend | null} spend
 * @param {string} unit
 */
export const getSpendAmount = (spend, unit) => Number((unit === 'usd' ? spend?.cost_nanousd : unit === 'tokens' ? spend?.tokens : spend?.requests) ?? 0);

/** A shorter lag is within the interval between refreshes. */
const minReportedLagSeconds = 5;

/** @param {string | null} behind The lag of the sums, as a duration of the API. */
export function renderLagNotice(behind) {
  const seconds = parseFloat(behind ?? '0');
  return seconds > minReportedLagSeconds && renderNotice(`Charges of the last ${formatDuration(seconds)} may be missing from the spend. The limits are current.`);
}
