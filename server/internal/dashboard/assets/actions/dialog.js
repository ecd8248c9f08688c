// The one dialog through which every change is made.
//
// Review sends the request with dry_run and shows its effect. Confirm then sends that same request, and any
// edit withdraws Confirm. The request is saved in the session's storage until its outcome is known, so after
// a lost response the action can only be retried under the same request id, or discarded, even after a reload.

import { ApiError, callAdmin, formatError } from '../core/api.js';
import { createNode, getElement, renderChildren } from '../core/dom.js';
import { focusHeading, requestRefresh } from '../core/refresh.js';
import { isAllowed } from '../core/session.js';
import { FieldError, Form } from './fields.js';

/**
 * @import { RequestOf } from '../core/api.js'
 * @import { Child } from '../core/dom.js'
 */

/**
 * @template {keyof Api.Methods} Method
 * @typedef {object} Action
 * @property {Method} method
 * @property {unknown} target What is changed. With method, it identifies the saved request.
 * @property {string} title
 * @property {Child} description
 * @property {string} successMessage
 * @property {boolean} [isDestructive]
 * @property {Record<string, string>} [initialValues]
 * @property {(form: Form) => Child} [renderFields]
 * @property {(form: Form, requestId: string) => RequestOf<Method>} buildRequest It throws a FieldError for invalid input.
 * @property {(response: Api.Methods[Method]['response'], request: RequestOf<Method>) => Child | Promise<Child>} renderEffect
 */

const dialogElement = getElement('#action', HTMLDialogElement);
const toastElement = getElement('#toast', HTMLElement);
const toastDurationMillis = 8000;
let toastTimer = 0;

/** @type {ActionDialog<any> | undefined} */
let currentDialog;

/**
 * Returns a button that opens an action, or nothing if the key's role does not allow it.
 * @template {keyof Api.Methods} Method
 * @param {string} label
 * @param {Action<Method>} action
 * @param {string} [style] Classes of the button.
 */
export const renderActionButton = (label, action, style) => isAllowed(action.method) &&
  createNode('button', { key: label, type: 'button', class: style, 'aria-haspopup': 'dialog', onclick: () => new ActionDialog(action).open() }, label);

export const closeActionDialog = () => dialogElement.close();

/**
 * @param {string} message
 * @param {'ok' | 'exhausted'} tone
 */
function showToast(message, tone) {
  renderChildren(toastElement, createNode(`p.${tone}`, message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => renderChildren(toastElement), toastDurationMillis);
}

// crypto.randomUUID is unavailable to a page that is served without TLS.
const generateRequestId = () => `console-${crypto.getRandomValues(new Uint8Array(12)).toHex()}`;

/** @template {keyof Api.Methods} Method */
class ActionDialog {
  /** @type {'editing' | 'previewing' | 'previewed' | 'sending' | 'unknown'} */
  #state = 'editing';
  /** The request whose effect is shown. @type {RequestOf<Method> | undefined} */
  #request;
  /** @type {Child} */
  #effect;
  #errorMessage = '';
  #formKey = generateRequestId();
  #action;
  #form;
  #storageName;

  /** @param {Action<Method>} action */
  constructor(action) {
    this.#action = action;
    this.#storageName = `ration-request ${action.method} ${JSON.stringify(action.target)}`;
    const saved = JSON.parse(sessionStorage.getItem(this.#storageName) ?? 'null');
    this.#form = new Form(saved?.values ?? { ...action.initialValues });
    if (saved) [this.#state, this.#request] = ['unknown', saved.request];
  }

  open() {
    currentDialog = this;
    this.#render();
    dialogElement.showModal();
  }

  /** @param {Event} event */
  #handleInput({ target }) {
    if (target instanceof HTMLInputElement) this.#form.values[target.name] = target.value;
    this.#startEditing();
  }

  #startEditing() {
    [this.#state, this.#request, this.#effect, this.#errorMessage] = ['editing', undefined, undefined, ''];
    this.#form.invalidFieldName = '';
    this.#render();
  }

  async #preview() {
    if (this.#state !== 'editing' && this.#state !== 'previewed') return;
    let request;
    try {
      request = { ...this.#action.buildRequest(this.#form, generateRequestId()), reason: this.#form.requireText('reason') };
    } catch (error) {
      if (!(error instanceof FieldError)) throw error;
      [this.#errorMessage, this.#form.invalidFieldName] = [error.message, error.fieldName];
      this.#render(`[name="${CSS.escape(error.fieldName)}"]`);
      return;
    }
    [this.#state, this.#request, this.#errorMessage] = ['previewing', request, ''];
    this.#render();
    try {
      const effect = await this.#action.renderEffect(await callAdmin(this.#action.method, { ...request, dry_run: true }), request);
      if (request !== this.#request) return;
      [this.#state, this.#effect] = ['previewed', effect];
      // The focus is not put on Confirm, so that pressing Enter twice confirms nothing.
      this.#render('.effect');
    } catch (error) {
      if (request !== this.#request) return;
      [this.#state, this.#effect, this.#errorMessage] = ['editing', undefined, `The review failed, and nothing was changed: ${formatError(error)}`];
      this.#render();
    }
  }

  async #confirm() {
    const isRetry = this.#state === 'unknown';
    if (!this.#request || (this.#state !== 'previewed' && !isRetry)) return;
    sessionStorage.setItem(this.#storageName, JSON.stringify({ values: this.#form.values, request: this.#request }));
    [this.#state, this.#errorMessage] = ['sending', ''];
    this.#render();
    try {
      await callAdmin(this.#action.method, this.#request);
      sessionStorage.removeItem(this.#storageName);
      showToast(this.#action.successMessage, 'ok');
      if (currentDialog === this) dialogElement.close();
    } catch (error) {
      // That a retry was refused says nothing about the first attempt.
      const isUnknown = isRetry || !(error instanceof ApiError) || error.isOutcomeUnknown;
      if (!isUnknown) sessionStorage.removeItem(this.#storageName);
      [this.#state, this.#effect] = isUnknown ? ['unknown', this.#effect] : ['editing', undefined];
      this.#errorMessage = isUnknown ? formatError(error) : `Nothing was changed: ${formatError(error)}`;
      if (currentDialog !== this || !dialogElement.open) showToast(`${this.#action.title}: ${this.#errorMessage}`, 'exhausted');
      this.#render(isUnknown ? '[name=confirm]' : '[name=review]');
    }
    requestRefresh();
  }

  #discard() {
    sessionStorage.removeItem(this.#storageName);
    this.#startEditing();
    this.#render('input');
  }

  /** @param {string} [focusSelector] The element to focus afterwards. */
  #render(focusSelector) {
    if (currentDialog !== this) return;
    const { title, description, renderFields } = this.#action;
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#preview();
    };
    renderChildren(dialogElement, createNode('form', { key: this.#formKey, novalidate: true, 'data-state': this.#state, onsubmit, oninput: this.#handleInput.bind(this) },
      createNode('h2', { id: 'action-title' }, title),
      createNode('p.description', description),
      createNode('fieldset.fields', { disabled: this.#state === 'sending' || this.#state === 'unknown' },
        renderFields?.(this.#form),
        this.#form.renderInput('reason', 'Reason', { hint: 'It is recorded with the name of your key.', spellcheck: 'true', autocapitalize: 'sentences' })),
      this.#effect && createNode('section.effect', { tabindex: -1, 'aria-labelledby': 'effect-title' },
        createNode('h3', { id: 'effect-title' }, 'If you confirm'), this.#effect),
      createNode('div.messages', { role: 'alert' },
        this.#errorMessage && createNode('p.error', this.#errorMessage),
        this.#state === 'unknown' && createNode('p.notice', { key: 'unknown' },
          'This change was sent, and may have been made. Retry is safe: it is made only once. Before you discard it, check the list of changes.')),
      createNode('div.buttons', this.#renderButtons())));
    // The preview and the errors are next to the buttons, which a tall form pushes out of view.
    if (this.#effect || this.#errorMessage) dialogElement.scrollTop = dialogElement.scrollHeight;
    if (focusSelector) /** @type {HTMLElement | null} */ (dialogElement.querySelector(focusSelector))?.focus();
  }

  #renderButtons() {
    const state = this.#state;
    const isBusy = state === 'previewing' || state === 'sending';
    /** @type {(name: string, label: string, onclick: () => void, style?: string) => Child} */
    const renderButton = (name, label, onclick, style) =>
      createNode('button', { key: name, name, type: 'button', class: style, 'aria-disabled': name === 'confirm' && isBusy, onclick }, label);
    return [
      state === 'unknown' && renderButton('discard', 'Discard', () => this.#discard()),
      renderButton('cancel', state === 'unknown' || state === 'sending' ? 'Close' : 'Cancel', closeActionDialog),
      state === 'editing' || state === 'previewing'
        ? createNode('button.primary', { key: 'review', name: 'review', 'aria-disabled': isBusy }, 'Review')
        : renderButton('confirm', state === 'unknown' ? 'Retry' : 'Confirm', () => this.#confirm(), `primary${this.#action.isDestructive ? ' exhausted' : ''}`),
    ];
  }
}

// The button that opened the dialog may no longer exist.
dialogElement.addEventListener('close', () => document.activeElement === document.body && focusHeading());
