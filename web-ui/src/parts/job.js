// Where a job went and what it spent, for the playground and for a receipt.

import { h } from "../lib/dom.js";
import { seconds } from "../lib/format.js";
import { card, hint, prose, stack, table, tile } from "./layout.js";
import { bar, energyFigure, fabricColor, fabricName, methodBadge } from "./marks.js";

/** @import { Energy, Job, Route } from "../lib/types.js" */

/** @type {Record<string, string>} */
const REASONS = {
  cheapest: "Predicted to be the best",
  constrained: "A better one was ruled out",
  pinned: "The job named it",
  exploring: "It was tried, to learn what it costs",
  failover: "The best of those left after a failure",
  amortized: "The best once other jobs share the model's loading",
};

/** @param {Pick<Job, "fabric" | "route" | "energy" | "timing">} job */
export function jobFigures({ fabric, route, energy, timing }) {
  const { above_idle_uj, uncertainty_uj, method } = energy;
  const tiles = [
    tile("Ran on", fabricName(fabric), REASONS[route.reason] ?? route.reason),
    tile("Energy above idle", energyFigure(above_idle_uj, method, uncertainty_uj), methodBadge(method)),
    tile("Time on the fabric", seconds(timing.run_us), `After ${seconds(timing.queue_us)} in the queue`),
  ];
  return stack(h("div", { class: "tiles" }, tiles), candidates(route, energy, timing.run_us));
}

/**
 * @param {Route} route
 * @param {Energy} energy
 * @param {number} runUs
 */
function candidates(route, energy, runUs) {
  const mostUj = Math.max(energy.above_idle_uj, ...route.candidates.map(({ energy_uj }) => energy_uj ?? 0));
  const priced = route.candidates.filter((candidate) => candidate.energy_uj !== undefined);
  const predictions = priced
    .toSorted((one, other) => one.energy_uj - other.energy_uj)
    .map(({ fabric, energy_uj, uncertainty_uj, duration_us }) => [
      [fabricName(fabric), fabric === route.fabric && h("span", { class: "badge good" }, "chosen")],
      methodBadge("predicted"),
      energyFigure(energy_uj, "predicted", uncertainty_uj),
      seconds(duration_us),
      bar(energy_uj / mostUj, fabricColor(fabric), "predicted"),
    ]);
  const spent = [
    h("strong", {}, "Spent"),
    methodBadge(energy.method),
    energyFigure(energy.above_idle_uj, energy.method, energy.uncertainty_uj),
    seconds(runUs),
    bar(energy.above_idle_uj / mostUj, fabricColor(route.fabric), energy.method),
  ];
  const ruledOut = route.candidates.map(({ fabric, excluded }) =>
    excluded ? hint(h("strong", {}, fabric), " was ruled out: ", prose(excluded)) : null,
  );
  const columns = ["Candidate", "Basis", ">Energy", ">Time", "Relative energy"];
  return card("Predicted and spent", table("Candidates", columns, [...predictions, spent]), h("div", {}, ruledOut));
}

/** @param {Energy} energy */
export function energyParts({ parts }) {
  const rows = parts.map((part) => [
    fabricName(part.fabric),
    part.domain,
    methodBadge(part.method),
    seconds(part.time_ns / 1000),
    energyFigure(part.above_idle_uj, part.method, part.uncertainty_uj),
    energyFigure(part.total_uj, part.method),
  ]);
  const columns = ["Fabric", "Power domain", "Method", ">Time charged", ">Above idle", ">With idle power"];
  return card("Parts of the energy", table("Parts", columns, rows));
}
