// How fabrics, statuses and joules look, which is the same on every page.

import { h } from "../lib/dom.js";
import { joules, whole } from "../lib/format.js";

/** @import { Fabric, Method, Run } from "../lib/types.js" */

/** @type {Record<Method | "predicted", string>} */
const METHODS = {
  measured: "Read from a counter while this work ran alone",
  apportioned: "This work's share of a counter's reading",
  calibrated: "This work's time, at a power that a counter measured earlier",
  estimated: "This work's time at rated watts. No counter was involved.",
  predicted: "What the router expected. Nothing was measured.",
};

/** @type {Record<string, string>} */
const TONES = {
  admitted: "good",
  succeeded: "good",
  passed: "good",
  starting: "warning",
  calibrating: "warning",
  differs: "warning",
  refused: "bad",
  quarantined: "bad",
  failed: "bad",
  mismatch: "bad",
};

const KINDS = ["cpu", "cuda", "webgpu", "reference"];
const SPARE_COLORS = 4;

/**
 * The first device of a kind has the kind's colour, unless it is another node's.
 * @param {string} id
 */
export function fabricColor(id) {
  if (id.includes("/")) return spareColor([...id].reduce((sum, letter) => sum + letter.charCodeAt(0), 0));
  const [kind, device = "0"] = id.split(":");
  if (KINDS.includes(kind) && device === "0") return `var(--${kind})`;
  return spareColor(2 * (Number(device) || 0) + (kind === "cuda" ? 2 : 3));
}

/** @param {number} index */
export const spareColor = (index) => `var(--spare-${index % SPARE_COLORS})`;

/**
 * @param {string} id
 * @param {string} label
 */
export const fabricName = (id, label = id) =>
  h("span", { class: "fabric", style: { "--color": fabricColor(id) } }, label);

/**
 * How many steps each fabric ran.
 * @param {Run[]} runs
 */
export function stepCounts(runs) {
  const counts = new Map();
  runs.forEach(({ fabric, count }) => counts.set(fabric, (counts.get(fabric) ?? 0) + count));
  return [...counts].map(([id, count]) => fabricName(id, `${id} × ${whole(count)}`));
}

/** @param {Fabric[]} fabrics */
export const admittedIds = (fabrics) => fabrics.filter(({ status }) => status === "admitted").map(({ id }) => id);

/** @param {Fabric[]} fabrics */
export const ownFabrics = (fabrics) => fabrics.filter(({ node }) => !node);

/**
 * The options of a menu that may pin a fabric.
 * @param {string[]} ids
 */
export const pinOptions = (ids) => ({ "": "Let the router choose", ...Object.fromEntries(ids.map((id) => [id, id])) });

/** @param {string} status */
export const statusBadge = (status) => h("span", { class: `badge ${TONES[status] ?? ""}` }, status);

/** @param {Method | "predicted"} method */
export const methodBadge = (method) => h("span", { class: `badge ${method}`, title: METHODS[method] }, method);

/**
 * A figure that no counter stands behind is in italics, after `≈`.
 * @param {number} energyUj
 * @param {Method | "predicted"} method
 * @param {number} [uncertaintyUj]
 */
export function energyFigure(energyUj, method, uncertaintyUj) {
  const isGuess = method === "estimated" || method === "predicted";
  const error = uncertaintyUj !== undefined && h("small", {}, ` ± ${joules(uncertaintyUj)}`);
  return h(
    "span",
    { class: `energy ${method}`, title: METHODS[method] },
    isGuess && "≈\u00a0",
    joules(energyUj),
    error,
  );
}

/**
 * Solid if a counter stands behind it, hatched if it is estimated, and hollow if it is predicted.
 * @param {number} share Of the full width.
 * @param {string} color
 * @param {Method | "predicted"} method
 */
export function bar(share, color, method) {
  const style = { "--color": color, width: `${(100 * share).toFixed(1)}%` };
  return h("span", { class: "track" }, h("span", { class: `bar ${method}`, style }));
}

/** @param {string} id */
export const receiptLink = (id, label = "Receipt") => h("a", { href: `#/receipts/${encodeURIComponent(id)}` }, label);

/** @type {Record<string, string>} */
export const OPERATIONS = {
  gemm: "GEMM",
  gemm_i8: "int8 GEMM",
  gemm_f32: "float32 GEMM",
  softmax: "Softmax",
  prefill: "Prefill",
  decode: "Decode",
  load_weights: "Loading weights",
  move_kv: "Moving a KV cache",
  calibration: "Calibration",
  cross_check: "Cross-checks",
};

/** @param {string} operation */
export const operationName = (operation) => OPERATIONS[operation] ?? operation;
