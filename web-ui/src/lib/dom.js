// Builds elements. A string is always text here, and never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | (Leaf | Leaf[])[]} Child */

/**
 * One showing of a page.
 * @typedef {object} Visit
 * @property {string} id The variable part of the path.
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal Fires when the visitor leaves.
 */

/**
 * A function among the attributes is a listener, and `style` is an object of CSS properties.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | undefined | Record<string, string> | EventListener>} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (typeof value === "object") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const present = children.flat(2).filter((child) => child != null && child !== false);
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : String(child))));
}

/**
 * Like `fill`, but keeps the nodes that look the same, and with them the focus and the selection.
 * @param {Element} element
 * @param {Child[]} children
 */
export function refresh(element, ...children) {
  patch(element, h("div", {}, ...children));
}

/**
 * @param {Node} old
 * @param {Node} next
 */
function patch(old, next) {
  const [kept, wanted] = [[...old.childNodes], [...next.childNodes]];
  wanted.forEach((node, index) => {
    if (!kept[index]) old.appendChild(node);
    else if (kept[index].cloneNode().isEqualNode(node.cloneNode())) patch(kept[index], node);
    else kept[index].replaceWith(node);
  });
  kept.slice(wanted.length).forEach((node) => node.remove());
}

/**
 * @template {Element} Type
 * @param {string} selector
 * @param {new () => Type} type
 */
export function find(selector, type) {
  const element = document.querySelector(selector);
  if (element instanceof type) return element;
  throw new Error(`the page has no ${selector}`);
}

/**
 * @param {string} name
 * @param {BlobPart} content
 */
export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Calls `task` after each pause until `signal` fires, unless the tab is hidden.
 * @param {() => Promise<void>} task
 * @param {number} pauseMs
 * @param {AbortSignal} signal
 */
export function poll(task, pauseMs, signal) {
  setTimeout(async () => {
    if (signal.aborted) return;
    if (!document.hidden) await task();
    poll(task, pauseMs, signal);
  }, pauseMs);
}
