// What the router has learned: energy and time against size, for each fabric.

import { get, post } from "../lib/api.js";
import { crossovers, leaders } from "../lib/crossovers.js";
import { fill, h, poll, refresh } from "../lib/dom.js";
import { counted, joules, seconds, si, whole } from "../lib/format.js";
import { Chart } from "../parts/chart.js";
import { button, offer } from "../parts/controls.js";
import { card, heading, hint, prose, stack, table } from "../parts/layout.js";
import { OPERATIONS, energyFigure, fabricColor, fabricName, methodBadge, operationName } from "../parts/marks.js";
import { empty, notice, problem } from "../parts/states.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { Answers, Cost } from "../lib/types.js" */

const POLL_MS = 3000;
const FOOTNOTE =
  "Multiply-adds include an allowance for the data that is moved. The reference runs only when pinned, so it is in no crossover.";

/** @type {Record<string, string>} */
const SIZE_UNITS = { softmax: "values", load_weights: "bytes", move_kv: "bytes" };

/**
 * @typedef {object} Measure
 * @property {string} title
 * @property {string} best What to call the lowest fabric.
 * @property {string} explanation
 * @property {(value: number) => string} format
 * @property {(cost: Cost) => [number, number]} read A value and its error.
 * @property {(cost: Cost) => boolean} isEstimate
 */

/** @type {Measure[]} */
const MEASURES = [
  {
    title: "Energy above idle",
    best: "cheapest",
    explanation: "Bars are 90% intervals. A dashed line rests on rated watts, and a solid one on a counter.",
    format: joules,
    read: (cost) => [Math.max(1, cost.energy_uj), cost.uncertainty_uj],
    isEstimate: (cost) => cost.method === "estimated",
  },
  {
    title: "Time",
    best: "quickest",
    explanation: "Bars are the spread between runs. Packing and transfers are included.",
    format: seconds,
    read: (cost) => [Math.max(1, cost.duration_ns) / 1000, (cost.duration_ns * cost.spread_percent) / 1e5],
    isEstimate: () => false,
  },
];

/** @param {Visit} visit */
export async function costsPage({ query, signal }) {
  const [trouble, refusal, progress, figures] = [stack(), stack(), stack(), h("div")];
  const panels = MEASURES.map((measure) => panel(measure, signal));
  const content = stack(
    h("div", { class: "pair" }, ...panels.map(({ element }) => element)),
    hint(FOOTNOTE),
    card("Figures", figures),
  );
  const nothing = h(
    "div",
    { class: "card" },
    empty("Nothing has been timed yet", "Each fabric is timed as it starts."),
  );
  const operation = h("select", { "aria-label": "Operation" });
  /** @type {Cost[]} */
  let costs = [];

  const draw = () => {
    const known = Object.keys(OPERATIONS).filter((name) => costs.some((cost) => cost.operation === name));
    if (known.length !== operation.length) {
      const chosen = operation.value || (query.get("operation") ?? "");
      offer(operation, Object.fromEntries(known.map((name) => [name, operationName(name)])), chosen);
    }
    const shown = costs.filter((cost) => cost.operation === operation.value && cost.size > 0);
    [nothing.hidden, content.hidden, operation.hidden] = [shown.length > 0, shown.length === 0, known.length === 0];
    const series = [...Map.groupBy(shown.toSorted(bySize), seriesName).values()].sort(bySeries);
    panels.forEach(({ show }) => show(series, SIZE_UNITS[operation.value] ?? "multiply-adds"));
    refresh(figures, costTable(series.flat()));
  };
  const update = async () => {
    const [answer, devices] = await Promise.all([get("costs", signal), get("fabrics", signal)]);
    costs = answer.costs;
    refresh(progress, calibration(devices));
    fill(trouble);
    draw();
  };
  const calibrate = async () => {
    try {
      refresh(progress, calibration(await (await post("v1/calibrate")).json()));
      fill(refusal);
    } catch (error) {
      fill(refusal, problem(error, calibrate));
    }
  };
  operation.addEventListener("change", () => {
    history.replaceState(null, "", `#/costs?operation=${operation.value}`);
    draw();
  });
  await update();
  poll(() => update().catch((error) => refresh(trouble, problem(error))), POLL_MS, signal);
  const summary = "What the router expects of each fabric, from calibration and from live jobs.";
  const top = heading("Costs", summary, operation, button("Calibrate", calibrate, "primary"));
  return stack(top, trouble, refusal, progress, nothing, content);
}

/** @type {(one: Cost, other: Cost) => number} */
const bySize = (one, other) => one.size - other.size;

/** @type {(one: Cost[], other: Cost[]) => number} */
const bySeries = ([one], [other]) => one.fabric.localeCompare(other.fabric) || other.threads - one.threads;

/** @param {Cost} cost */
const seriesName = ({ fabric, threads }) => (fabric === "cpu" ? `cpu, ${counted(threads, "thread")}` : fabric);

/**
 * @param {Measure} measure
 * @param {AbortSignal} signal
 */
function panel({ title, best, explanation, format, read, isEstimate }, signal) {
  const formatX = (/** @type {number} */ size) => si(size, "");
  const chart = new Chart({ label: `${title} against size`, height: 320, formatX, formatY: format }, signal);
  const [axis, findings] = [h("span", { class: "muted" }), h("div", { class: "findings" })];
  /** @type {(series: Cost[][], unit: string) => void} */
  const show = (series, unit) => {
    const xs = [...new Set(series.flat().map(({ size }) => size))].sort((one, other) => one - other);
    const lines = series.map((costs, index) => {
      const readings = xs.map((x) => costs.filter(({ size }) => size === x).map(read)[0] ?? [null, null]);
      const { fabric } = costs[0];
      const rank = index - series.findIndex(([first]) => first.fabric === fabric);
      return {
        label: seriesName(costs[0]),
        color: `color-mix(in srgb, ${fabricColor(fabric)} ${Math.max(30, 100 - 40 * rank)}%, var(--card))`,
        isEstimate: costs.some(isEstimate),
        values: readings.map(([value]) => value),
        errors: readings.map(([, error]) => error),
      };
    });
    // The reference runs only when it is pinned, so it takes over from nothing.
    const rivals = series.filter(([{ fabric }]) => fabric !== "reference");
    const curves = rivals.map((costs) => ({
      fabric: costs[0].fabric,
      points: costs.map((cost) => /** @type {[number, number]} */ ([cost.size, read(cost)[0]])),
    }));
    const found = crossovers(curves);
    chart.show({ xs, lines, marks: found.map(({ size, cost }) => [size, cost]) });
    axis.textContent = ` by size, in ${unit}`;
    const basis = () => rivals.flat().some(isEstimate) && [" ", methodBadge("estimated")];
    const sentences = found.map(({ size, from, to }) =>
      h(
        "p",
        {},
        fabricName(to),
        " overtakes ",
        fabricName(from),
        ` at the ring, near ${formatX(size)} ${unit}.`,
        basis(),
      ),
    );
    const ahead = leaders(curves).map((id, index) => [index > 0 && " or ", fabricName(id)]);
    const steady = h("p", {}, "No crossover in the sizes that were timed. The ", best, " is ", ahead, ".", basis());
    refresh(findings, found.length > 0 ? sentences : ahead.length > 0 && steady);
  };
  return { show, element: card([title, axis], chart.element, findings, hint(explanation)) };
}

/** @param {Cost[]} costs */
function costTable(costs) {
  const rows = costs.map((cost) => [
    fabricName(cost.fabric, seriesName(cost)),
    si(cost.size, ""),
    [seconds(cost.duration_ns / 1000), h("small", {}, ` ± ${cost.spread_percent}%`)],
    energyFigure(cost.energy_uj, cost.method, cost.uncertainty_uj),
    methodBadge(cost.method),
    whole(cost.samples),
  ]);
  return table("Costs", ["Fabric", ">Size", ">Time", ">Energy", "Method", ">Runs"], rows);
}

/** @param {Answers["fabrics"]} devices */
function calibration({ fabrics, calibration_faults = [] }) {
  const waiting = fabrics.filter(({ calibrating }) => calibrating).map(({ id }) => id);
  const advice = "It runs while the machine is idle, and gives way to any job. The charts follow along.";
  return [
    waiting.length > 0 && notice("warning", `Calibrating ${waiting.join(", ")}`, advice),
    ...calibration_faults.map((fault) => notice("warning", "A calibration failed", prose(fault))),
  ];
}
