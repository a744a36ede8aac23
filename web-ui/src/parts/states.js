// What a page shows when it has nothing else to show.

import { ApiError, token } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { messageOf } from "../lib/format.js";
import { button, field, form } from "./controls.js";
import { prose } from "./layout.js";

/** @import { Child } from "../lib/dom.js" */

/** @type {Record<string, string>} */
const TITLES = {
  unreachable: "The service cannot be reached",
  unavailable: "The service is not ready",
  overloaded: "The service is busy",
  not_found: "Not found",
  forbidden: "That is not allowed",
};

/** @param {string} text */
export const loading = (text) => h("p", { class: "loading", role: "status" }, `${text}…`);

/**
 * @param {string} title
 * @param {Child[]} advice
 */
export const empty = (title, ...advice) => h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, ...advice));

/**
 * @param {"good" | "warning" | "bad"} tone
 * @param {Child} title
 * @param {Child[]} children
 */
export function notice(tone, title, ...children) {
  const role = tone === "bad" ? "alert" : "status";
  return h("div", { class: `notice ${tone}`, role }, h("strong", {}, title), h("div", {}, ...children));
}

/**
 * Explains an error, and asks for a token if one could cure it.
 * @param {unknown} error
 * @param {() => unknown} [retry]
 */
export function problem(error, retry) {
  const code = error instanceof ApiError ? error.code : "";
  const detail = h("p", {}, prose(messageOf(error)));
  if (code === "unauthorized") {
    const title = token.value ? "That token was not accepted" : "This service needs a token";
    const advice = prose("Its operator lists the tokens in the `--tokens` file. Yours is kept until this tab closes.");
    return notice(token.value ? "bad" : "warning", title, h("p", {}, advice), tokenForm(retry));
  }
  const cure = code === "forbidden" && token.value ? tokenForm(retry) : retry && button("Try again", retry);
  return notice("bad", TITLES[code] ?? "That did not work", detail, cure);
}

/** @param {() => unknown} [retry] */
function tokenForm(retry) {
  const title = "Printable ASCII characters, with no space among them";
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*", title });
  const use = () => {
    token.value = input.value.trim();
    dispatchEvent(new Event("tokenchange"));
    retry?.();
  };
  return form("row bottom", use, field("Token", input), h("button", { class: "primary" }, "Use token"));
}
