// Form controls.

import { h } from "../lib/dom.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * @param {string} label
 * @param {() => unknown} action
 */
export const button = (label, action, style = "") =>
  h("button", { type: "button", class: style, onclick: () => action() }, label);

/**
 * @param {string} style
 * @param {() => unknown} submit Is called once the browser has validated the controls.
 * @param {Child[]} children
 */
export function form(style, submit, ...children) {
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { class: style, onsubmit }, ...children);
}

let fields = 0;

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function field(label, control) {
  control.id = `field-${++fields}`;
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control);
}

/**
 * @param {string} label
 * @param {string} explanation
 */
export function toggle(label, explanation) {
  const input = h("input", { type: "checkbox", role: "switch" });
  return { input, element: h("label", { class: "toggle" }, input, h("span", {}, label, h("small", {}, explanation))) };
}

/**
 * Sets a menu's options, and keeps the choice if it is still among them.
 * @param {HTMLSelectElement} menu
 * @param {Record<string, string> | string[]} options Labels by value, or values that are their own labels.
 */
export function offer(menu, options, chosen = menu.value) {
  const pairs = Array.isArray(options) ? options.map((value) => [value, value]) : Object.entries(options);
  menu.replaceChildren(...pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
  return menu;
}

/**
 * @param {Record<string, string> | string[]} options
 * @param {string | null} [chosen]
 */
export const select = (options, chosen) => offer(h("select"), options, chosen ?? "");

/**
 * @param {number} value
 * @param {number} min
 * @param {number} max
 * @param {number | "any"} step
 */
export const number = (value, min, max, step = 1) =>
  h("input", { type: "number", value, min, max, step, required: true });

/**
 * Takes files that are dropped on it, or picked in its dialog.
 * @param {string} label
 * @param {string} explanation
 * @param {(files: File[]) => unknown} take
 */
export function dropZone(label, explanation, take, multiple = false) {
  const input = h("input", { type: "file", class: "unseen", multiple });
  const zone = h("label", { class: "drop" }, input, h("strong", {}, label), h("small", {}, explanation));
  /** @param {FileList | null | undefined} files */
  const pass = (files) => files?.length && take([...files]);
  input.addEventListener("change", () => {
    pass(input.files);
    // The same file may be picked again after an edit.
    input.value = "";
  });
  zone.addEventListener("dragover", () => zone.classList.add("ready"));
  zone.addEventListener("dragleave", () => zone.classList.remove("ready"));
  zone.addEventListener("drop", (event) => {
    zone.classList.remove("ready");
    pass(event.dataTransfer?.files);
  });
  return zone;
}
