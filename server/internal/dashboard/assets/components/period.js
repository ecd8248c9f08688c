// The day or month of a report, which the parameters "window" and "at" of the address choose.

import { amendAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';
import { formatDate } from '../core/format.js';
import { getServerTime } from '../core/session.js';
import { renderSegments } from './layout.js';

/** @import { Parameters } from '../core/address.js' */

export const dayMillis = 86_400_000;

/** @param {string | number} time */
export const formatDay = (time) => new Date(time).toISOString().slice(0, 10);

export class Period {
  /**
   * @param {Parameters} parameters "at" is a month, a day or a time; a time with no offset is in UTC.
   * @throws {RangeError}
   */
  constructor({ window = 'month', at }) {
    if (window !== 'day' && window !== 'month') throw new RangeError('The parameter “window” of the address must be day or month.');
    const time = new Date(at ? parseTime(at) : getServerTime());
    const [year, month, day] = [time.getUTCFullYear(), time.getUTCMonth(), time.getUTCDate()];
    this.isDay = window === 'day';
    this.start = Date.UTC(year, month, this.isDay ? day : 1);
    this.end = this.isDay ? this.start + dayMillis : Date.UTC(year, month + 1);
    this.isCurrent = this.start <= getServerTime() && getServerTime() < this.end;
    /** The fields that name the period in a request. */
    this.request = { window, at: at && time.toISOString() };
    this.title = formatDate(this.start, { weekday: this.isDay ? 'short' : undefined, day: this.isDay ? 'numeric' : undefined, month: 'long', year: 'numeric' });
  }

  renderSteps() {
    /** @type {(name: string, symbol: string, time: number) => import('../core/dom.js').Child} */
    const renderStep = (name, symbol, time) =>
      createNode('a.step', { key: name, 'aria-label': name, href: amendAddress({ at: formatDay(time), page_token: undefined }) }, symbol);
    return [
      !this.isCurrent && createNode('a', { href: amendAddress({ at: undefined, page_token: undefined }) }, 'Back to now'),
      createNode('div.segments', { key: 'steps' },
        renderStep('Earlier', '‹', this.start - 1),
        this.end <= getServerTime() ? renderStep('Later', '›', this.end) : createNode('span.step', { 'aria-hidden': true }, '›')),
    ];
  }

  renderControls() {
    return [
      this.renderSteps(),
      renderSegments('Period', [
        { label: 'Day', changes: { window: 'day', ...(this.isCurrent && { at: undefined }) }, isCurrent: this.isDay },
        { label: 'Month', changes: { window: undefined }, isCurrent: !this.isDay },
      ]),
    ];
  }
}

/** @param {string} text */
function parseTime(text) {
  const [, date, clock = 'T00:00', offset = 'Z'] = /^(\d{4}-\d\d(?:-\d\d)?)(T[\d:.]+)?(Z|[-+ ]\d\d:\d\d)?$/i.exec(text) ?? [];
  const day = date?.length === 7 ? `${date}-01` : date;
  // A query string decodes "+" as a space, and Date.parse reads 30 February as a day of March.
  const time = Date.parse(`${day}${clock}${offset.replace(' ', '+')}`);
  if (Number.isNaN(time) || formatDay(day) !== day) {
    throw new RangeError('The parameter “at” of the address must be a month or a day, such as 2027-01 or 2027-01-15.');
  }
  return time;
}
