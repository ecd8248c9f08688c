// The models and items that were used with no price.

import { renderCard, renderNote, renderPageHeading, renderTable } from '../components/layout.js';
import { Period } from '../components/period.js';
import { renderAmount, renderText } from '../components/text.js';
import { createNode } from '../core/dom.js';

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadUnpricedPage(parameters, call) {
  const period = new Period(parameters);
  const { unpriced } = await call('top', { ...period.request, by: 'model', count: 1 });
  const table = renderTable(unpriced, {
    getKey: ({ model, item }) => JSON.stringify([model, item]),
    isStacked: true,
    columns: [
      { title: 'Model', render: ({ model }) => (model ? createNode('b', renderText(model)) : 'None was named') },
      { title: 'Missing price', render: ({ item }) => (item ? ['The item ', renderText(item)] : 'Its tokens') },
      { title: 'Requests', style: 'number', render: ({ requests }) => renderAmount(requests) },
      { title: 'Tokens', style: 'number', render: ({ tokens }) => renderAmount(tokens) },
    ],
  });
  return {
    title: 'Unpriced usage',
    content: [
      renderPageHeading('Usage with no price', { caption: 'Spend and margin omit what this usage cost.', controls: period.renderControls() }),
      renderCard({ id: 'unpriced', title: `${period.title} (UTC)` }, unpriced.length === 0 ? renderNote('No usage in this period lacked a price.') : [
        table,
        renderNote('To price later calls, add these under ', createNode('code', 'prices'), ' in the policy, or run ', createNode('code', 'ration prices import'), '.'),
      ]),
    ],
  };
}
