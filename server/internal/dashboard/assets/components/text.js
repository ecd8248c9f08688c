// Text that comes from callers, and the links, amounts and times that every page shows.

import { formatAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';
import { formatAmount, formatDateTime, formatDuration, formatExactAmount } from '../core/format.js';
import { getServerTime, session } from '../core/session.js';

/**
 * @import { Child } from '../core/dom.js'
 * @import { Amount } from '../core/format.js'
 */

const joiningScripts = ['Arabic', 'Syriac', 'Mongolian', 'Devanagari', 'Bengali', 'Gurmukhi', 'Gujarati', 'Oriya', 'Tamil', 'Telugu',
  'Kannada', 'Malayalam', 'Sinhala', 'Myanmar', 'Khmer'].map((script) => String.raw`\p{scx=${script}}`).join('');

// The first group is a character that is invisible or reorders the line, or a space that looks like another or that HTML would collapse.
// The other alternatives consume the sequences in which such characters are part of the spelling.
const escapePattern = new RegExp([
  String.raw`\p{RGI_Emoji}`,
  String.raw`\p{Extended_Pictographic}\uFE0F?(?:\u200D\p{Extended_Pictographic}\uFE0F?)+`,
  String.raw`(?<=[${joiningScripts}])[\u200C\u200D]`,
  String.raw`([\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]|[^\S \u3000]|^\s|\s$|(?<=\s)\s)`,
].join('|'), 'gv');

/**
 * Replaces the characters that would make two different ids look the same with escapes, such as \u{200b}.
 * @param {string} text
 */
export function escapeInvisible(text) {
  if (/^[!-~]+( [!-~]+)*$/.test(text)) return text;
  return text.replace(escapePattern, (match, invisible) => (invisible ? `\\u{${invisible.codePointAt(0).toString(16)}}` : match));
}

/**
 * Shows text that Ration did not write, isolated from the direction of the text around it.
 * @param {string} text
 */
export const renderText = (text) => (text === '' ? createNode('i', '(empty)') : createNode('bdi', escapeInvisible(text)));

/**
 * Shows an operator's sentences, in which the kind and the number of spaces mean nothing.
 * @param {string} text
 */
export const renderProse = (text) => renderText(text.trim().replace(/\s+/g, ' '));

/**
 * @param {'user' | 'account' | 'call' | 'limit'} page
 * @param {string} id
 * @param {Child} [label]
 */
export const renderLink = (page, id, label = renderText(id)) => createNode('a', { href: formatAddress(page, { id }) }, label);

/**
 * Shows the value of a label, as a link if it names a user or an account.
 * @param {string} name
 * @param {string} value
 */
export function renderLabelValue(name, value) {
  if (value !== '' && name === 'user') return renderLink('user', value);
  return value !== '' && name === session.account_label ? renderLink('account', value) : renderText(value);
}

/**
 * Names whom a counter or a pause is for, as in "user alice, model large".
 * @param {{user?: string, labels?: Record<string, string>} | null} subject
 * @param {{hasLinks?: boolean}} [options]
 * @returns {Child}
 */
export function renderSubject(subject, { hasLinks = true } = {}) {
  const entries = [...subject?.user ? [['user', subject.user]] : [], ...Object.entries(subject?.labels ?? {})];
  if (entries.length === 0) return 'everyone';
  return joinNodes(entries.map(([name, value]) => [renderText(name), ' ', createNode('b', hasLinks ? renderLabelValue(name, value) : renderText(value))]), ', ');
}

/**
 * @param {Child[]} nodes Those that are false or empty are omitted.
 * @param {string} [separator]
 */
export const joinNodes = (nodes, separator = ' · ') => nodes.filter(Boolean).map((node, index) => [index > 0 && separator, node]);

/**
 * Shows a rounded amount, with the exact one as its tooltip.
 * @param {Amount | undefined} amount
 * @param {string} [unit]
 */
export const renderAmount = (amount = 0, unit) => createNode('span', { title: formatExactAmount(amount, unit) }, formatAmount(amount, unit));

/**
 * Says how far a time is from the server's, as in "in 3 hours".
 * @param {string} time
 */
export function formatRelativeTime(time) {
  const seconds = (Date.parse(time) - getServerTime()) / 1000;
  if (seconds > 0) return `in ${formatDuration(seconds)}`;
  return seconds > -60 ? 'just now' : `${formatDuration(-seconds)} ago`;
}

/** @param {string | null} time */
export const renderRelativeTime = (time) => time && createNode('time', { datetime: time, title: formatDateTime(time) }, formatRelativeTime(time));

/** @param {string | null} time */
export const renderTime = (time) => time && createNode('time', { datetime: time, title: formatRelativeTime(time) }, formatDateTime(time));

/** @param {string | null} time */
export const renderTimeWithDistance = (time) => time && [renderTime(time), ` (${formatRelativeTime(time)})`];
