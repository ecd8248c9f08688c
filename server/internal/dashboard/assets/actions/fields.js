// The inputs of an action's form, and the parsing of what was typed in them.

import { createNode } from '../core/dom.js';
import { parseAmount } from '../core/format.js';

/** @import { Attributes, Child } from '../core/dom.js' */

export class FieldError extends Error {
  /**
   * @param {string} fieldName
   * @param {string} message
   */
  constructor(fieldName, message) {
    super(message);
    this.fieldName = fieldName;
  }
}

/** Form holds the text of each field by name. A field that is hidden and shown again keeps its text. */
export class Form {
  /** The name of the field that the current error is about. */
  invalidFieldName = '';
  /** @type {Map<string, string>} */
  #labels = new Map();

  /** @param {Record<string, string>} values */
  constructor(values) {
    this.values = values;
  }

  /**
   * @param {string} name
   * @param {string} label
   * @param {{hint?: Child} & Record<string, unknown>} [options] The other properties are attributes of the input.
   */
  renderInput(name, label, { hint, ...attributes } = {}) {
    this.#labels.set(name, label);
    const id = `field-${name}`;
    return createNode('div.field', { key: name },
      createNode('label', { for: id }, label),
      createNode('input', {
        id, name, value: this.values[name], autocomplete: 'off', autocapitalize: 'off', spellcheck: 'false',
        'aria-invalid': name === this.invalidFieldName, 'aria-describedby': Boolean(hint) && `${id}-hint`, .../** @type {Attributes} */ (attributes),
      }),
      hint && createNode('small', { id: `${id}-hint` }, hint));
  }

  /**
   * @param {string} name
   * @param {string} label
   * @param {string} unit
   * @param {Child} [hint]
   */
  renderAmountInput(name, label, unit, hint) {
    return this.renderInput(name, `${label} (${unit === 'usd' ? 'dollars' : unit})`, { hint, inputmode: unit === 'usd' ? 'decimal' : 'numeric' });
  }

  /**
   * @param {string} name
   * @param {string} label
   * @param {Record<string, string | false>} choices Labels by value. Those that are false are omitted.
   */
  renderChoice(name, label, choices) {
    this.#labels.set(name, label);
    return createNode('fieldset.choice', { key: name }, createNode('legend', label),
      Object.entries(choices).map(([value, text]) => text && createNode('label', { key: value },
        createNode('input', { type: 'radio', name, value, checked: this.values[name] === value }), text)));
  }

  /**
   * Returns the trimmed text of a field, which may be empty.
   * @param {string} name
   */
  readText(name) {
    return this.values[name]?.trim() ?? '';
  }

  /** @param {string} name */
  requireText(name) {
    if (this.readText(name) === '') throw this.createError(name, 'is required');
    return this.readText(name);
  }

  /**
   * @param {string} name
   * @param {string} [unit]
   */
  requireAmount(name, unit) {
    const text = this.requireText(name);
    try {
      return parseAmount(text, unit);
    } catch (error) {
      throw this.createError(name, /** @type {RangeError} */ (error).message);
    }
  }

  /**
   * Reads an input of the type datetime-local as UTC.
   * @param {string} name
   */
  requireTime(name) {
    const time = new Date(`${this.readText(name)}Z`);
    if (Number.isNaN(time.getTime())) throw this.createError(name, 'needs a date and a time');
    return time.toISOString();
  }

  /**
   * @param {string} name
   * @param {string} problem
   */
  createError(name, problem) {
    return new FieldError(name, `“${this.#labels.get(name)}” ${problem}.`);
  }
}
