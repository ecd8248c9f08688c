// The building blocks of a page.

import { amendAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';
import { renderText } from './text.js';

/** @import { Child } from '../core/dom.js' */

/**
 * @param {Child} title
 * @param {{caption?: Child, controls?: Child}} [options]
 */
export const renderPageHeading = (title, { caption, controls } = {}) => createNode('div.page-heading', { key: 'heading' },
  createNode('div.title', createNode('h1', { tabindex: -1 }, title), caption && createNode('p.muted', caption)),
  controls && createNode('div.controls', controls));

/**
 * @param {{id: string, title: Child, controls?: Child}} options
 * @param {...Child} content
 */
export const renderCard = ({ id, title, controls }, ...content) => createNode('section.card', { id, key: id, 'aria-labelledby': `${id}-title` },
  createNode('div.card-heading', createNode('h2', { id: `${id}-title` }, title), controls), content);

/**
 * Lays out two columns of cards, which become one on a narrow screen.
 * @param {Child} wideColumn
 * @param {Child} narrowColumn
 */
export const renderColumns = (wideColumn, narrowColumn) =>
  createNode('div.columns', { key: 'columns' }, createNode('div.column', wideColumn), createNode('div.column', narrowColumn));

/** @param {...Child} text */
export const renderNote = (...text) => createNode('p.note', text);

/** @param {...Child} text */
export const renderNotice = (...text) => createNode('p.notice', text);

/**
 * @param {Child} text
 * @param {'neutral' | 'ok' | 'near' | 'exhausted'} [tone]
 */
export const renderTag = (text, tone = 'neutral') => createNode(`span.tag.${tone}`, text);

/**
 * Draws consecutive fractions of a whole.
 * @param {...number} fractions
 */
export const renderBar = (...fractions) =>
  createNode('div.bar', { 'aria-hidden': true }, fractions.map((fraction) => createNode('span', { hidden: !(fraction > 0), '--size': Math.min(fraction, 1) })));

/** @param {[string, Child][]} entries Those with no value are omitted. */
export const renderProperties = (entries) => createNode('dl.properties',
  entries.map(([name, value]) => value && createNode('div', { key: name }, createNode('dt', renderText(name)), createNode('dd', value))));

/**
 * Shows links that choose the value of one parameter of the address.
 * @param {string} name The accessible name of the group.
 * @param {{label: Child, changes: import('../core/address.js').Parameters, isCurrent: boolean}[]} choices
 */
export const renderSegments = (name, choices) => createNode('div.segments', { role: 'group', 'aria-label': name },
  choices.map(({ label, changes, isCurrent }) =>
    createNode('a', { key: JSON.stringify(changes), href: amendAddress(changes), 'aria-current': isCurrent }, label)));

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Child} render
 * @property {string} [style] Classes: "number" aligns right, "nowrap" keeps one line, and "optional" hides it on a phone.
 */

/**
 * On a phone, each row of a table with isStacked becomes a block of labelled values.
 * @template Row
 * @param {Row[]} rows
 * @param {{getKey: (row: Row) => string, columns: (Column<Row> | false)[], isStacked?: boolean}} options
 */
export function renderTable(rows, { getKey, columns, isStacked = false }) {
  const visibleColumns = columns.filter((column) => column !== false);
  return createNode('table', { class: isStacked && 'stacked' },
    createNode('thead', createNode('tr', visibleColumns.map(({ title, style }) => createNode('th', { class: style, scope: 'col' }, title)))),
    createNode('tbody', rows.map((row) => createNode('tr', { key: getKey(row) },
      visibleColumns.map(({ title, style, render }) => createNode('td', { class: style, 'data-title': title }, createNode('div', render(row))))))));
}

/**
 * Links to the next page of a list, and to its first.
 * @param {string} parameter The parameter of the address that holds the page token.
 * @param {string | undefined} currentToken
 * @param {string} nextToken
 */
export const renderPager = (parameter, currentToken, nextToken) => (currentToken || nextToken) && createNode('div.pager',
  currentToken && createNode('a.button', { key: 'first', href: amendAddress({ [parameter]: undefined }) }, 'First page'),
  nextToken && createNode('a.button', { key: 'next', href: amendAddress({ [parameter]: nextToken }) }, 'Next page'));

/**
 * Shows preformatted text, which the keyboard can scroll.
 * @param {string} name The accessible name.
 * @param {Child} content
 */
export const renderCode = (name, content) => createNode('pre', { tabindex: 0, role: 'group', 'aria-label': name }, content);
