// The log's entries, a page at a time. The filters and the page are in the address.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { localTime, seconds } from "../lib/format.js";
import { button, field, form, select } from "../parts/controls.js";
import { stack, table } from "../parts/layout.js";
import { energyFigure, fabricName, methodBadge, operationName, receiptLink, statusBadge } from "../parts/marks.js";
import { receiptsHeading } from "../parts/sections.js";
import { empty, problem } from "../parts/states.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { ReceiptSummary } from "../lib/types.js" */

const PAGE_ENTRIES = 25;
const COLUMNS = ["Entry", "Work", "Fabric", ">Energy", "Method", ">Time", "Status", "Caller", "Finished"];

/** @param {Visit} visit */
export async function receiptsPage({ query, signal }) {
  const { fabrics } = await get("fabrics", signal);
  const controls = filterControls(
    query,
    fabrics.map(({ id }) => id),
  );
  /** The cursor of each page after the first, up to the one that is shown. */
  let cursors = query.getAll("cursor");
  let [nextCursor, latest] = ["", 0];
  const [list, position] = [h("div"), h("span", { class: "muted", role: "status" })];
  const newer = button("Newer", () => turn(cursors.slice(0, -1)));
  const older = button("Older", () => turn([...cursors, nextCursor]));

  /** @param {string[]} trail */
  const load = async (trail) => {
    const [filters, ticket] = [new URLSearchParams(), ++latest];
    for (const [name, { control }] of Object.entries(controls)) if (control.value) filters.set(name, control.value);
    const asked = new URLSearchParams([...filters, ...trail.slice(-1).map((cursor) => ["cursor", cursor])]);
    const { receipts, next_cursor } = await get("receipts", signal, `?limit=${PAGE_ENTRIES}&${asked}`);
    if (ticket !== latest) return;
    [cursors, nextCursor] = [trail, next_cursor ?? ""];
    [newer.disabled, older.disabled] = [trail.length === 0, !next_cursor];
    position.textContent = `Page ${trail.length + 1}`;
    fill(list, receipts.length > 0 ? table("Receipts", COLUMNS, receipts.map(row)) : nothing(filters));
    trail.forEach((cursor) => filters.append("cursor", cursor));
    history.replaceState(null, "", filters.size > 0 ? `#/receipts?${filters}` : "#/receipts");
  };
  /** @type {(trail: string[]) => Promise<void>} */
  const turn = (trail) =>
    load(trail).catch((error) =>
      fill(
        list,
        problem(error, () => turn(trail)),
      ),
    );
  await load(cursors);

  const fields = Object.values(controls).map(({ label, control }) => field(label, control));
  const filters = form("filters", () => turn([]), fields, h("button", {}, "Refresh"));
  filters.addEventListener("change", () => turn([]));
  const pager = h("div", { class: "row spread" }, position, h("div", { class: "row" }, newer, older));
  return stack(receiptsHeading("#/receipts"), h("div", { class: "card" }, filters, list, pager));
}

/**
 * @param {URLSearchParams} query
 * @param {string[]} fabrics
 */
function filterControls(query, fabrics) {
  /** @type {(name: string, label: string, values: string[]) => { label: string, control: HTMLSelectElement }} */
  const menu = (name, label, values) => {
    // An address may name a fabric that has since gone.
    const options = [...values, query.get(name) ?? ""].filter(Boolean).map((value) => [value, value]);
    return { label, control: select({ "": "Any", ...Object.fromEntries(options) }, query.get(name)) };
  };
  return {
    op: menu("op", "Operation", ["gemm", "softmax", "decode"]),
    fabric: menu("fabric", "Fabric", fabrics),
    status: menu("status", "Status", ["succeeded", "failed", "cancelled"]),
    method: menu("method", "Method", ["measured", "apportioned", "calibrated", "estimated"]),
    caller: { label: "Caller", control: h("input", { value: query.get("caller") ?? "", placeholder: "Any" }) },
    kind: { label: "Entries", control: select({ "": "Jobs", all: "All kinds" }, query.get("kind")) },
  };
}

/** @param {ReceiptSummary} entry */
function row({ id, kind, log_index, finished_at, op, model, fabric, status, energy, timing, caller }) {
  return [
    receiptLink(id, `#${log_index}`),
    [kind === "receipt" && op ? operationName(op) : kind, model && h("small", { class: "aside" }, ` ${model.name}`)],
    fabric && fabricName(fabric),
    energy && energyFigure(energy.above_idle_uj, energy.method),
    energy && methodBadge(energy.method),
    timing && seconds(timing.run_us),
    status && statusBadge(status),
    caller,
    finished_at && localTime(finished_at),
  ];
}

/** @param {URLSearchParams} filters */
function nothing(filters) {
  if (filters.size > 0) return empty("No receipt matches", h("a", { href: "#/receipts" }, "Clear the filters"));
  return empty("There are no receipts yet", "Run a job in the ", h("a", { href: "#/playground" }, "playground"), ".");
}
