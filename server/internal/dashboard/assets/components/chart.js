// A chart of stacked columns. It is laid out by CSS, so it fits any width with no script.

import { createNode } from '../core/dom.js';
import { formatAxisTick } from '../core/format.js';
import { escapeInvisible, renderText } from './text.js';

/**
 * @typedef {object} ChartColumn
 * @property {string} title
 * @property {number[]} values One for each series.
 * @property {[string, string][]} figures The names and values in the tooltip.
 * @property {string} [axisLabel]
 * @property {string} [href]
 * @property {'past' | 'current' | 'future'} phase
 */

const maxGridIntervals = 5;

/** @param {number[]} values */
export const sumValues = (values) => values.reduce((sum, value) => sum + value, 0);

/**
 * @param {{name: string, unit: string, columns: ChartColumn[], seriesNames?: string[]}} chart
 */
export function renderChart({ name, unit, columns, seriesNames }) {
  const highest = Math.max(...columns.map((column) => sumValues(column.values)));
  const interval = roundUpInterval(highest / maxGridIntervals || (unit === 'usd' ? 1e9 : 1));
  const intervalCount = Math.max(1, Math.ceil(highest / interval));
  const ticks = Array.from({ length: intervalCount + 1 }, (_, index) => formatAxisTick((intervalCount - index) * interval, unit));
  const tabStop = columns.findLastIndex((column) => column.phase !== 'future');
  return [
    createNode('div.chart', { role: 'group', 'aria-label': `${name}. The arrow keys move between the columns.`, onkeydown: moveFocus },
      createNode('div.grid', { 'aria-hidden': true }, ticks.map((tick) => createNode('div', createNode('span', tick)))),
      createNode('div.plot', columns.map((column, index) =>
        renderColumn(column, { scale: intervalCount * interval, isTabStop: index === tabStop, isRightHalf: 2 * index >= columns.length })))),
    seriesNames && createNode('ul.legend', seriesNames.map((series, index) => createNode(`li.series-${index}`, renderText(series)))),
  ];
}

/**
 * Returns the least of 1, 2, 5, 10, 20 and so on that is at least minimum.
 * @param {number} minimum
 */
function roundUpInterval(minimum) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(minimum)));
  return power * ([1, 2, 5].find((factor) => factor * power >= minimum) ?? 10);
}

/**
 * @param {ChartColumn} column
 * @param {{scale: number, isTabStop: boolean, isRightHalf: boolean}} options
 */
function renderColumn({ title, values, figures, axisLabel, href, phase }, { scale, isTabStop, isRightHalf }) {
  const label = axisLabel && createNode('span.axis-label', axisLabel);
  if (phase === 'future') return createNode('div.point', { key: title }, label);
  const heading = phase === 'current' ? `${title}, so far` : title;
  const total = sumValues(values);
  const attributes = {
    key: title, href, role: !href && 'img', tabindex: isTabStop ? 0 : -1,
    'aria-label': `${heading}: ${figures.map(([name, value]) => `${escapeInvisible(name)} ${value}`).join(', ') || 'nothing'}`,
  };
  return createNode(`${href ? 'a' : 'div'}.point.${phase}`, attributes,
    total > 0 && createNode('span.stack', { '--size': total / scale },
      values.map((value, index) => value > 0 && createNode(`span.series-${index}`, { '--size': value / total }))),
    label,
    createNode('div.tooltip', { class: isRightHalf && 'leftward' }, createNode('b', heading),
      figures.map(([name, value]) => [createNode('span.muted', renderText(name)), createNode('span.number', value)])));
}

/** @param {KeyboardEvent} event */
function moveFocus(event) {
  if (!(event.target instanceof Element) || event.altKey || event.metaKey) return;
  const neighbor = { ArrowLeft: event.target.previousElementSibling, ArrowRight: event.target.nextElementSibling }[event.key];
  if (neighbor instanceof HTMLElement) neighbor.focus();
}
