// A page is a tree of plain objects, which renderChildren applies to the document. Existing elements are
// updated in place, so a refresh keeps the focus, the scroll positions and the selection. A string always
// becomes a text node: nothing is ever parsed as HTML.

/**
 * @typedef {string | number | boolean | null | undefined | ((event: any) => void)} AttributeValue
 * @typedef {Record<string, AttributeValue>} Attributes
 * @typedef {VirtualNode | string | false | null | undefined} Leaf
 * @typedef {Leaf | ChildList} Child
 * @typedef {{[index: number]: Child, length: number}} ChildList
 */

export class VirtualNode {
  /**
   * @param {string} tag
   * @param {Attributes} attributes
   * @param {Child} children
   */
  constructor(tag, attributes, children) {
    this.tag = tag;
    this.attributes = attributes;
    this.children = children;
  }
}

/**
 * Describes an element. Among its attributes, `key` identifies it among its siblings, `onclick` and the like
 * are event handlers, and `--name` is a CSS custom property. False, null and undefined are omitted.
 * @param {string} selector A tag followed by classes, such as "a.button".
 * @param {...(Child | Attributes)} content The attributes, if there are any, and then the children.
 */
export function createNode(selector, ...content) {
  const [tag, ...classes] = selector.split('.');
  const attributes = /** @type {Attributes} */ (content[0]?.constructor === Object ? content.shift() : {});
  const className = [...classes, attributes.class].filter(Boolean).join(' ');
  return new VirtualNode(tag, { ...attributes, class: className || null }, /** @type {Child[]} */ (content));
}

/** @type {WeakMap<Node, VirtualNode>} */
const renderedNodes = new WeakMap();

/**
 * Makes the children of parent equal to content.
 * @param {Element} parent
 * @param {...Child} content
 */
export function renderChildren(parent, ...content) {
  const focused = document.activeElement;
  updateChildren(parent, content);
  // Moving an element among its siblings removes the focus from it.
  if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

/** @param {VirtualNode | string | undefined} node */
const getIdentity = (node) => (node instanceof VirtualNode ? `${node.tag} ${node.attributes.key ?? ''}` : '#text');

/**
 * @param {Element} parent
 * @param {Child} content
 */
function updateChildren(parent, content) {
  const children = /** @type {(VirtualNode | string)[]} */ (/** @type {unknown[]} */ ([content]).flat(Infinity).filter(Boolean));
  const unused = Map.groupBy(parent.childNodes, (node) => (node instanceof Text ? '#text' : renderedNodes.has(node) && getIdentity(renderedNodes.get(node))));
  const nodes = children.map((child) => updateNode(unused.get(getIdentity(child))?.shift(), child));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {ChildNode | undefined} existing
 * @param {VirtualNode | string} child
 */
function updateNode(existing, child) {
  if (typeof child === 'string') {
    const text = existing ?? new Text();
    if (text.nodeValue !== child) text.nodeValue = child;
    return text;
  }
  const element = /** @type {HTMLElement} */ (existing ?? document.createElement(child.tag));
  const previous = renderedNodes.get(element)?.attributes ?? {};
  for (const name of Object.keys({ ...previous, ...child.attributes })) {
    if (name !== 'key' && previous[name] !== child.attributes[name]) setAttribute(element, name, child.attributes[name]);
  }
  renderedNodes.set(element, child);
  updateChildren(element, child.children);
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {AttributeValue} value
 */
function setAttribute(element, name, value) {
  if (name.startsWith('on')) Reflect.set(element, name, value);
  else if (name.startsWith('--')) element.style.setProperty(name, String(value ?? ''));
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, String(value));
}

/**
 * Returns an element of index.html.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 */
export function getElement(selector, type) {
  const element = document.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} matches no ${type.name}`);
  return element;
}

/**
 * Ignores the second click of a double click if it is on another control than the first. That happens when
 * the first click opens or closes a dialog, or removes a row.
 */
export function ignoreStrayClicks() {
  /** @type {Element | null} */
  let firstControl = null;
  addEventListener('click', (event) => {
    const control = event.target instanceof Element ? event.target.closest('a, button, summary') : null;
    if (event.detail <= 1) {
      firstControl = control;
    } else if (control && control !== firstControl) {
      event.preventDefault();
      event.stopPropagation();
    }
  }, { capture: true });
}
