// Pausing and resuming calls.

import { renderNotice } from '../components/layout.js';
import { joinNodes, renderSubject } from '../components/text.js';
import { createNode } from '../core/dom.js';
import { renderActionButton } from './dialog.js';

/**
 * @import { Action } from './dialog.js'
 * @import { Form } from './fields.js'
 * @typedef {{user?: string, labels?: Record<string, string>}} Selector
 */

/** @param {Selector} selector */
const describeSelector = (selector) => renderSubject(selector, { hasLinks: false });

/** @param {Form} form */
function readSelector(form) {
  switch (form.values.scope) {
    case 'user': return { user: form.requireText('user') };
    case 'label': return { labels: { [form.requireText('label')]: form.requireText('value') } };
    case 'all': return {};
    default: throw form.createError('scope', 'needs a choice');
  }
}

/**
 * @param {Selector} [selector] If it is given it never passes through an input, which would drop its line breaks.
 * @returns {Action<'pause'>}
 */
export const createPauseAction = (selector) => ({
  method: 'pause',
  target: selector ?? null,
  title: 'Pause calls',
  description: [selector && ['For ', describeSelector(selector), '. '], 'New calls are refused within a second. Those in progress can still be settled.'],
  successMessage: 'The calls are paused.',
  isDestructive: true,
  renderFields: (form) => !selector && [
    form.renderChoice('scope', 'Which calls', { user: 'Those of one user', label: 'Those with a label', all: 'All calls, of everyone' }),
    form.values.scope === 'user' && form.renderInput('user', 'User id'),
    form.values.scope === 'label' && createNode('div.field-grid', form.renderInput('label', 'Label'), form.renderInput('value', 'Value')),
  ],
  buildRequest: (form, requestId) => ({ selector: selector ?? readSelector(form), literal: Boolean(selector), request_id: requestId }),
  renderEffect: ({ changed, warnings }, request) => [
    createNode('p', changed ? 'New calls are refused for ' : 'Nothing changes: calls are already paused for ', describeSelector(/** @type {Selector} */ (request.selector)), '.'),
    warnings.map((warning) => renderNotice(`Warning: ${warning}`)),
  ],
});

/**
 * @param {Api.Selector} selector
 * @returns {Action<'resume'>}
 */
const createResumeAction = (selector) => ({
  method: 'resume',
  target: selector,
  title: 'Resume calls',
  description: ['For ', describeSelector(selector), '.'],
  successMessage: 'The pause was lifted.',
  buildRequest: (_, requestId) => ({ selector, request_id: requestId }),
  renderEffect: ({ lifted, pauses }) => [
    createNode('p', lifted ? 'This pause is lifted.' : 'Nothing changes: this pause is no longer in force.'),
    createNode('p', pauses.length > 0 ? ['Calls stay paused for ', joinNodes(pauses.map(describeSelector), '; '), '.'] : 'No pause remains.'),
  ],
});

/** @param {Api.Selector[]} pauses */
export const renderPauses = (pauses) => pauses.length > 0 && createNode('ul.pauses', { key: 'pauses', 'aria-label': 'Pauses' }, pauses.map((selector) =>
  createNode('li.notice.exhausted', { key: JSON.stringify(selector) },
    createNode('span', createNode('strong', 'Paused'), ' for ', renderSubject(selector), '. New calls are refused.'),
    renderActionButton('Resume…', createResumeAction(selector), 'small'))));
