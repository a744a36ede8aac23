// One fabric: its status, its meter, and how to fix what is missing.

import { post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { counted, watts } from "../lib/format.js";
import { button } from "./controls.js";
import { card, facts, prose } from "./layout.js";
import { fabricName, methodBadge, statusBadge } from "./marks.js";
import { loading, notice, problem } from "./states.js";

/** @import { Fabric, Statistics } from "../lib/types.js" */

/** @type {Record<string, string>} */
const SOURCES = {
  rapl: "RAPL",
  nvml_energy: "NVML energy counter",
  nvml_power: "NVML power sensor",
  hwmon_energy: "hwmon energy counter",
  hwmon_power: "hwmon power sensor",
};

/** @param {{ source: string, scope: string }} meter */
export function meterName({ source, scope }) {
  return source === "estimate" ? [methodBadge("estimated"), ` ${scope}`] : `${SOURCES[source] ?? source}: ${scope}`;
}

/**
 * @param {Fabric} fabric
 * @param {Statistics} statistics
 * @param {Element} outcome Shows how an action on the fabric ended.
 */
export function fabricCard(fabric, statistics, outcome) {
  const { id, status, meter, power_mw } = fabric;
  const jobs = statistics.fabrics.find((load) => load.fabric === id)?.queue_depth;
  const badges = [fabric.calibrating && statusBadge("calibrating"), statusBadge(status)];
  return h(
    "section",
    { class: "card", "aria-label": id },
    h("div", { class: "row spread" }, h("h3", {}, fabricName(id)), h("div", { class: "row" }, badges)),
    facts({
      Node: fabric.node,
      Device: fabric.device,
      Driver: fabric.driver,
      Meter: meter && meterName(meter),
      Power: power_mw !== null && `${watts(power_mw)} on the whole meter`,
      Load: jobs !== undefined && (jobs === 0 ? "Idle" : counted(jobs, "job")),
      Models: fabric.models.join(", "),
    }),
    remedy(fabric),
    status === "quarantined" && !fabric.node && button("Test again and readmit", () => readmit(id, outcome)),
  );
}

/**
 * What is wrong with each meter, once for all the fabrics that share it.
 * @param {Fabric[]} fabrics
 */
export function meterCards(fabrics) {
  return [...Map.groupBy(fabrics, ({ meter }) => meter?.domain).values()].map((users) => {
    const [{ meter }] = users;
    if (!meter?.reason) return null;
    const lack = meter.source === "estimate" ? "No energy counter" : "No better meter";
    return card(`${lack} for ${users.map(({ id }) => id).join(", ")}`, remedy(meter));
  });
}

/** @param {{ reason: string | null, fix: string | null }} fault */
function remedy({ reason, fix }) {
  return reason !== null && h("div", { class: "remedy" }, facts({ Reason: prose(reason), Fix: fix && prose(fix) }));
}

/**
 * @param {string} id
 * @param {Element} outcome
 */
async function readmit(id, outcome) {
  fill(outcome, loading(`Testing ${id}`));
  try {
    await post(`v1/fabrics/${encodeURIComponent(id)}/readmit`);
    fill(outcome, notice("good", `${id} passed, and gets work again`));
  } catch (error) {
    const retry = () => readmit(id, outcome);
    fill(outcome, problem(error, retry));
  }
}
