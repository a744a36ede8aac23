// Power, jobs and energy over time.

import { h } from "../lib/dom.js";
import { joules, si, watts } from "../lib/format.js";
import { Chart } from "./chart.js";
import { card } from "./layout.js";
import { spareColor } from "./marks.js";

/** @import { Snapshot } from "../lib/types.js" */
/** @import { Line } from "./chart.js" */

const KEPT_US = 3600e6;
/** A rate over a shorter time is mostly noise. */
const RATE_WINDOW_US = 8e6;
/** The service's snapshots and the page's own are on clocks that may differ by this much. */
const CLOCK_SLACK_US = 5e6;
const ESTIMATE = { color: "var(--estimate)", isEstimate: true };

export class Timeline {
  /** @type {Snapshot[]} */
  #live = [];
  /** @type {Snapshot[]} */
  #points = [];
  #power;
  #jobs;
  #energy;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    /** @type {(label: string, formatY: (value: number) => string) => Chart} */
    const chart = (label, formatY) => new Chart({ label: `${label} over time`, formatY, height: 160 }, signal);
    this.#power = chart("Power", watts);
    this.#jobs = chart("Jobs a minute", (rate) => (rate < 1 ? String(Number(rate.toPrecision(2))) : si(rate, "")));
    this.#energy = chart("Energy", joules);
    this.element = h(
      "div",
      { class: "trio" },
      card("Power", this.#power.element),
      card("Jobs a minute", this.#jobs.element),
      card("Total energy of jobs", this.#energy.element),
    );
  }

  /**
   * The service's history fills the times at which this page was not looking.
   * @param {Snapshot[]} history
   * @param {Snapshot} now
   */
  add(history, now) {
    const last = this.#live.at(-1);
    const hasRestarted = last && (now.jobs < last.jobs || now.at_us < last.at_us);
    this.#live = [...(hasRestarted ? [] : this.#live.filter(({ at_us }) => now.at_us - at_us < KEPT_US)), now];
    const unseen = history.filter((old) =>
      this.#live.every(({ at_us }) => Math.abs(at_us - old.at_us) > CLOCK_SLACK_US),
    );
    this.#points = [...unseen, ...this.#live].sort((one, other) => one.at_us - other.at_us);
  }

  /** @param {number} spanS */
  draw(spanS) {
    const [all, endS] = [this.#points, (this.#points.at(-1)?.at_us ?? 0) / 1e6];
    const first = Math.max(0, all.findIndex(({ at_us }) => at_us / 1e6 >= endS - spanS) - 1);
    const points = all.slice(first);
    const xs = points.map(({ at_us }) => at_us / 1e6);
    /** @type {[number, number]} */
    const range = [Math.max(endS - spanS, Math.min(xs[0], endS - 60)), endS];
    /** @param {(point: Snapshot) => number} total */
    const perSecond = (total) => rates(all, total).slice(first);

    const domains = [...new Set(points.flatMap(({ power_mw }) => Object.keys(power_mw)))].sort();
    /** @type {Line[]} */
    const power = domains.map((domain, index) => ({
      label: domain.length > 16 ? `${domain.slice(0, 15)}…` : domain,
      color: domain === "host" ? "var(--accent)" : spareColor(index),
      values: points.map(({ power_mw }) => power_mw[domain] ?? null),
    }));
    /** @type {Line[]} */
    const energy = [];
    const backedUj = points.map(({ above_idle_uj, estimated_uj }) => above_idle_uj - estimated_uj);
    if (domains.length > 0 || backedUj.some(Boolean)) {
      energy.push({ label: "From counters", color: "var(--accent)", values: backedUj });
    }
    if (domains.length === 0 || points.some(({ estimated_uj }) => estimated_uj > 0)) {
      power.push({ label: "Jobs, estimated", ...ESTIMATE, values: perSecond((point) => point.estimated_uj / 1000) });
      energy.push({ label: "Estimated", ...ESTIMATE, values: points.map(({ estimated_uj }) => estimated_uj) });
    }
    const jobs = { label: "Finished", color: "var(--accent)", values: perSecond((point) => 60 * point.jobs) };
    this.#power.show({ xs, range, lines: power });
    this.#jobs.show({ xs, range, lines: [jobs] });
    this.#energy.show({ xs, range, lines: energy });
  }
}

/**
 * How fast a total grew just before each point.
 * @param {Snapshot[]} points
 * @param {(point: Snapshot) => number} total
 */
function rates(points, total) {
  let start = 0;
  return points.map((point) => {
    while (point.at_us - points[start + 1]?.at_us >= RATE_WINDOW_US) start++;
    const elapsedS = (point.at_us - points[start].at_us) / 1e6;
    return elapsedS > 0 ? Math.max(0, total(point) - total(points[start])) / elapsedS : null;
  });
}
