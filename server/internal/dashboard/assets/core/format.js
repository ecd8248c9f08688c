// Numbers and times as text. The API sends 64-bit integers as strings, and money in nano-dollars.

/** @typedef {string | number | bigint} Amount */

/** @param {Intl.NumberFormatOptions} options */
const createFormatter = (options) => new Intl.NumberFormat('en-US', options).format;

/** @type {Intl.NumberFormatOptions} */
const dollarOptions = { style: 'currency', currency: 'USD' };
const formatInteger = createFormatter({ maximumFractionDigits: 0 });
const formatCompactInteger = createFormatter({ notation: 'compact', maximumSignificantDigits: 3 });
const formatCents = createFormatter(dollarOptions);
const formatFractionOfCent = createFormatter({ ...dollarOptions, maximumSignificantDigits: 2 });
const formatNanoDollars = createFormatter({ ...dollarOptions, maximumFractionDigits: 9 });
const formatCompactDollars = createFormatter({ ...dollarOptions, notation: 'compact', maximumSignificantDigits: 3 });

/**
 * Returns a decimal string, which Intl formats without the rounding of a float.
 * @param {Amount} nanoDollars
 */
const convertToDollars = (nanoDollars) => /** @type {`${number}`} */ (`${BigInt(nanoDollars)}e-9`);

/**
 * Formats an amount briefly, without the name of its unit.
 * @param {Amount} amount
 * @param {string} [unit]
 */
export function formatAmount(amount, unit) {
  const magnitude = Math.abs(Number(amount));
  if (unit !== 'usd') return (magnitude < 100_000 ? formatInteger : formatCompactInteger)(BigInt(amount));
  return (magnitude > 0 && magnitude < 1e7 ? formatFractionOfCent : formatCents)(convertToDollars(amount));
}

/**
 * @param {Amount} amount
 * @param {string} [unit]
 */
export const formatExactAmount = (amount, unit) => (unit === 'usd' ? formatNanoDollars(convertToDollars(amount)) : formatInteger(BigInt(amount)));

/**
 * Formats an amount with the name of its unit, as in "$0.25" or "1 token".
 * @param {Amount} amount
 * @param {string} unit "usd", or a plural noun that ends in "s".
 * @param {typeof formatAmount} [format]
 */
export function formatQuantity(amount, unit, format = formatAmount) {
  return unit === 'usd' ? format(amount, unit) : `${format(amount, unit)} ${Number(amount) === 1 ? unit.slice(0, -1) : unit}`;
}

/**
 * @param {number} amount
 * @param {string} unit
 */
export function formatAxisTick(amount, unit) {
  if (unit !== 'usd') return formatCompactInteger(amount);
  return (amount % 1e9 > 0 ? formatNanoDollars : formatCompactDollars)(convertToDollars(amount));
}

/**
 * Formats an amount as parseAmount reads it.
 * @param {Amount} amount
 * @param {string} unit
 */
export const formatAmountInput = (amount, unit) => formatExactAmount(amount, unit).replace(/[$,]|\.00$/g, '');

/**
 * Converts typed text to the API's integer. A comma is an error, because it is a decimal mark in some locales.
 * @param {string} text
 * @param {string} [unit]
 * @throws {RangeError}
 */
export function parseAmount(text, unit) {
  const isMoney = unit === 'usd';
  const pattern = isMoney ? /^\$?(?=\.?\d)(\d*)(?:\.(\d{0,9}))?$/ : /^(\d+)$/;
  const [, whole, fraction = ''] = pattern.exec(text.trim().replace(/(?<=\d)_(?=\d)/g, '')) ?? [];
  if (whole === undefined) {
    throw new RangeError(isMoney ? 'must be dollars with no comma or sign, such as 1250.50' : 'must be a whole number with no comma or sign, such as 25000');
  }
  const amount = BigInt(whole + (isMoney ? fraction.padEnd(9, '0') : ''));
  if (amount !== BigInt.asIntN(64, amount)) throw new RangeError('is too large');
  return String(amount);
}

/**
 * Rounds down, so that 100% means all.
 * @param {number} fraction
 */
export const formatPercent = (fraction) => (fraction > 0 && fraction < 0.01 ? '<1%' : `${formatInteger(Math.floor(fraction * 100 + 1e-9))}%`);

/**
 * @param {string | number} time RFC 3339, or milliseconds since the epoch.
 * @param {Intl.DateTimeFormatOptions} options
 */
export const formatDate = (time, options) => new Date(time).toLocaleString('en-GB', { timeZone: 'UTC', ...options });

/** @param {string | number} time */
export const formatTimeOfDay = (time) => formatDate(time, { hour: '2-digit', minute: '2-digit' });

/** @param {string | number} time */
export const formatDateTime = (time) => `${formatDate(time, { day: 'numeric', month: 'short', year: 'numeric' })}, ${formatTimeOfDay(time)} UTC`;

/** @type {[number, string][]} */
const durationUnits = [[86_400, 'days'], [3600, 'hours'], [60, 'minutes']];

/** @param {number} seconds */
export function formatDuration(seconds) {
  const [unitSeconds, unit] = durationUnits.find(([size]) => seconds >= 1.5 * size) ?? [1, 'seconds'];
  return formatQuantity(Math.max(1, Math.round(seconds / unitSeconds)), unit);
}
