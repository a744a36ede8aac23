// The overview: the fabrics, and what they have spent.

import { request } from "../lib/api.js";
import { fill, h, poll, refresh } from "../lib/dom.js";
import { counted, percent, sum, watts, whole } from "../lib/format.js";
import { select } from "../parts/controls.js";
import { fabricCard, meterCards } from "../parts/fabric-card.js";
import { card, heading, hint, prose, stack, table, tile } from "../parts/layout.js";
import { bar, energyFigure, fabricColor, fabricName, methodBadge, operationName, ownFabrics } from "../parts/marks.js";
import { empty, notice, problem } from "../parts/states.js";
import { Timeline } from "../parts/timeline.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { Answers, Snapshot, Statistics } from "../lib/types.js" */

const POLL_MS = 2000;
const SPANS_S = { 300: "Last 5 minutes", 900: "Last 15 minutes", 3600: "Last hour" };
/** The service spends these on no job. */
const OVERHEADS = ["calibration", "cross_check"];

/** @param {Visit} visit */
export async function overviewPage({ signal }) {
  const [trouble, outcome, warnings, meters] = [stack(), stack(), stack(), stack()];
  const [tiles, cards] = [h("div", { class: "tiles" }), h("div", { class: "cards" })];
  const [breakdown, savings] = [stack(), stack()];
  const [timeline, span] = [new Timeline(signal), select(SPANS_S)];
  span.ariaLabel = "Time span";
  span.addEventListener("change", () => timeline.draw(Number(span.value)));

  const update = async () => {
    const { statistics, fabrics, calibration_faults = [], cluster, now } = await read(signal);
    refresh(tiles, headline(statistics, now));
    refresh(warnings, apart(cluster), mismatches(statistics), calibration_faults.map(calibrationFault));
    refresh(cards, ...fabrics.map((fabric) => fabricCard(fabric, statistics, outcome)));
    refresh(meters, meterCards(ownFabrics(fabrics)));
    refresh(breakdown, energyBreakdown(statistics));
    refresh(savings, fixedFabrics(statistics));
    timeline.add(statistics.history, now);
    timeline.draw(Number(span.value));
    fill(trouble);
  };
  const retry = () => update().catch((error) => refresh(trouble, problem(error)));
  await update();
  poll(retry, POLL_MS, signal);

  return stack(
    heading("Overview", "What this service has spent since it started.", span),
    trouble,
    warnings,
    tiles,
    timeline.element,
    h("div", { class: "pair" }, card("Where the joules went", breakdown), card("Against one fixed fabric", savings)),
    h("h2", {}, "Fabrics"),
    outcome,
    cards,
    meters,
  );
}

/** @param {Answers["fabrics"]["cluster"]} cluster */
function apart(cluster) {
  if (!cluster?.reason) return null;
  return notice("bad", `${cluster.node} is apart from its cluster, and serves with its own fabrics`, cluster.reason);
}

/** @param {AbortSignal} signal */
async function read(signal) {
  const answers = await Promise.all(["v1/statistics", "v1/fabrics"].map((path) => request(path, { signal })));
  /** @type {[Statistics, Answers["fabrics"]]} */
  const [statistics, devices] = [await answers[0].json(), await answers[1].json()];
  // The history is on the service's clock, which the Date header gives to the second.
  const skewMs = Date.parse(answers[0].headers.get("date") ?? "") - Date.now();
  const ofJobs = statistics.energy.filter(({ operation }) => !OVERHEADS.includes(operation));
  const own = ownFabrics(devices.fabrics);
  const powers = own.flatMap(({ meter, power_mw }) => (meter && power_mw ? [[meter.domain, power_mw]] : []));
  /** @type {Snapshot} */
  const now = {
    at_us: 1000 * (Date.now() + (Math.abs(skewMs) > 5000 ? skewMs : 0)),
    jobs: sum(statistics.jobs.map(({ count }) => count)),
    above_idle_uj: sum(ofJobs.map((total) => total.above_idle_uj)),
    estimated_uj: sum(ofJobs.map((total) => (total.method === "estimated" ? total.above_idle_uj : 0))),
    power_mw: Object.fromEntries(powers),
  };
  return { statistics, ...devices, now };
}

/**
 * @param {Statistics} statistics
 * @param {Snapshot} now
 */
function headline({ jobs, fabrics, predicted }, now) {
  const powersMw = Object.values(now.power_mw);
  const failed = sum(jobs.map(({ status, count }) => (status === "failed" ? count : 0)));
  const inFlight = sum(fabrics.map(({ queue_depth }) => queue_depth));
  return [
    powersMw.length > 0
      ? tile("Power now", watts(sum(powersMw)), methodBadge("measured"), ` ${counted(powersMw.length, "meter")}`)
      : tile("Power now", "–", "No counter has a reading"),
    tile("Jobs", whole(now.jobs), `${whole(inFlight)} in flight, ${whole(failed)} failed`),
    energyTile(now),
    savingTile(predicted),
  ];
}

/** @param {Snapshot} totals */
function energyTile({ above_idle_uj, estimated_uj }) {
  const label = "Energy of jobs";
  if (above_idle_uj === 0) return tile(label, "–", "No job has run");
  if (estimated_uj === 0) return tile(label, energyFigure(above_idle_uj, "calibrated"), "Above idle, from counters");
  const share = estimated_uj < above_idle_uj && ` ${percent(estimated_uj / above_idle_uj)} of it`;
  return tile(label, energyFigure(above_idle_uj, "estimated"), methodBadge("estimated"), share);
}

/**
 * Only a fabric that could have run as many of the jobs as any other is a fair rival.
 * @param {Statistics["predicted"]} predicted
 */
function savingTile({ fixed, jobs }) {
  const label = "Saved by routing";
  const [best] = fixed.toSorted(
    (one, other) => other.jobs - one.jobs || one.energy_uj - one.chosen_uj - (other.energy_uj - other.chosen_uj),
  );
  if (!best) return tile(label, "–", "No job has been routed");
  const savedUj = best.energy_uj - best.chosen_uj;
  const scope = best.jobs < jobs ? `, on the ${counted(best.jobs, "job")} it could run` : "";
  const comparison =
    savedUj === 0
      ? ` ${best.fabric} alone does as well`
      : ` ${percent(Math.abs(savedUj) / best.energy_uj)} ${savedUj > 0 ? "less" : "more"} than ${best.fabric} alone`;
  return tile(label, energyFigure(savedUj, "predicted"), methodBadge("predicted"), comparison + scope);
}

/** @param {Statistics} statistics */
function energyBreakdown({ energy }) {
  if (energy.length === 0) {
    return empty("Nothing has run yet", "Send a job from the ", h("a", { href: "#/playground" }, "playground"), ".");
  }
  const totals = energy.toSorted((one, other) => other.above_idle_uj - one.above_idle_uj);
  const rows = totals.map(({ fabric, operation, method, above_idle_uj }) => [
    fabricName(fabric),
    operationName(operation),
    methodBadge(method),
    energyFigure(above_idle_uj, method),
    bar(above_idle_uj / totals[0].above_idle_uj, fabricColor(fabric), method),
  ]);
  return table("Energy by fabric and work", ["Fabric", "Work", "Method", ">Above idle", "Relative"], rows);
}

/** @param {Statistics} statistics */
function fixedFabrics({ predicted: { jobs, chosen_uj, fixed } }) {
  if (jobs === 0) return empty("No job has been routed", "A job counts here when it is not pinned to a fabric.");
  const mostUj = Math.max(chosen_uj, ...fixed.map(({ energy_uj }) => energy_uj));
  /** @type {(name: Node, color: string, jobs: number, energyUj: number) => (Node | string)[]} */
  const row = (name, color, jobs, energyUj) => [
    name,
    whole(jobs),
    energyFigure(energyUj, "predicted"),
    bar(energyUj / mostUj, color, "predicted"),
  ];
  const rivals = fixed
    .toSorted((one, other) => one.energy_uj - other.energy_uj)
    .map(({ fabric, jobs, energy_uj }) =>
      row(fabricName(fabric, `All on ${fabric}`), fabricColor(fabric), jobs, energy_uj),
    );
  const rows = [row(h("strong", {}, "As routed"), "var(--accent)", jobs, chosen_uj), ...rivals];
  return [
    table("Predicted energy", ["Placement", ">Jobs", ">Predicted", "Relative"], rows),
    hint("The router's own predictions for the jobs that were not pinned. They cannot prove a saving."),
  ];
}

/** @param {Statistics} statistics */
function mismatches({ mismatches }) {
  const title = `${counted(mismatches, "cross-check")} found different bits`;
  return mismatches > 0 && notice("bad", title, "A fabric that was wrong is quarantined, and shows its reason below.");
}

/** @param {string} fault */
const calibrationFault = (fault) => notice("warning", "A calibration failed", prose(fault));
