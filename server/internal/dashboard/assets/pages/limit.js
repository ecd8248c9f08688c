// The counters of one limit. Those that belong to no user or account can be changed only here.

import { renderCounters } from '../components/counters.js';
import { renderCard, renderNote, renderPageHeading, renderPager } from '../components/layout.js';
import { renderText } from '../components/text.js';
import { callAdmin } from '../core/api.js';

const pageSize = 25;

/**
 * @param {Api.ListUsageResponse} response
 * @returns {Api.CounterStatus[]}
 */
const listStatuses = ({ counters }) =>
  counters.map((usage) => ({ ...usage, counter: { limit: usage.limit?.name ?? '', user: usage.user, labels: usage.labels, literal: true } }));

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadLimitPage({ id = '', page_token: pageToken }, call) {
  const request = { limit: id, page_size: pageSize, page_token: pageToken };
  const response = await call('list_usage', request);
  return {
    title: id,
    content: [
      renderPageHeading(renderText(id), { caption: 'Limit' }),
      renderCard({ id: 'limits', title: 'Counters in the current window' },
        response.counters.length === 0 ? renderNote(response.next_page_token ? 'This page has none; the next may.' : 'It has none.')
          : renderCounters(listStatuses(response), async () => listStatuses(await callAdmin('list_usage', request))),
        renderPager('page_token', pageToken, response.next_page_token)),
    ],
  };
}
