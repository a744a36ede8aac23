// The pieces that every page is made of.

import { h } from "../lib/dom.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * @param {string} title
 * @param {Child} summary
 * @param {Child[]} actions
 */
export function heading(title, summary, ...actions) {
  const text = h("div", {}, h("h1", {}, title), h("p", { class: "muted" }, summary));
  return h("div", { class: "heading" }, text, h("div", { class: "row" }, ...actions));
}

/** @param {Child[]} children */
export const stack = (...children) => h("div", { class: "stack" }, ...children);

/**
 * @param {Child} title
 * @param {Child[]} children
 */
export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), ...children);

/** @param {Child[]} children */
export const hint = (...children) => h("p", { class: "hint" }, ...children);

/**
 * @param {string} label
 * @param {Child} value
 * @param {Child[]} detail
 */
export function tile(label, value, ...detail) {
  const parts = [h("h2", {}, label), h("p", { class: "figure" }, value), hint(...detail)];
  return h("section", { class: "card tile", "aria-label": label }, parts);
}

/**
 * Links between the pages of one section.
 * @param {Record<string, string>} labels By address.
 * @param {string} current
 */
export function tabs(labels, current) {
  const link = (/** @type {string} */ href) =>
    h("a", { href, "aria-current": href === current && "page" }, labels[href]);
  return h("nav", { class: "tabs", "aria-label": "Views" }, Object.keys(labels).map(link));
}

/**
 * Names and values. One without a value is left out.
 * @param {Record<string, Child>} values
 */
export function facts(values) {
  const present = Object.entries(values).filter(([, value]) => value != null && value !== false && value !== "");
  const pairs = present.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
  return h("dl", { class: "facts" }, pairs);
}

/**
 * @param {string} label
 * @param {string[]} columns One that starts with `>` is aligned to the right.
 * @param {Child[][]} rows
 */
export function table(label, columns, rows) {
  const align = (/** @type {number} */ column) => ({ class: columns[column].startsWith(">") && "number" });
  const head = columns.map((name, column) => h("th", { scope: "col", ...align(column) }, name.replace(/^>/, "")));
  const body = rows.map((cells) => h("tr", {}, ...cells.map((cell, column) => h("td", align(column), cell))));
  const grid = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div", { class: "scroll", role: "group", "aria-label": label, tabindex: 0 }, grid);
}

/**
 * @param {string} summary
 * @param {Child[]} children
 */
export const disclosure = (summary, ...children) => h("details", {}, h("summary", {}, summary), ...children);

/**
 * The service quotes commands in backticks.
 * @param {string} text
 */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
