// "This browser": whether the visitor's own GPU gives the bits of the reference.

import { findAdapter, runCorpus } from "../gpu/corpus.js";
import { download, fill, h, refresh } from "../lib/dom.js";
import { counted, si, whole } from "../lib/format.js";
import { button, field, select } from "../parts/controls.js";
import { card, disclosure, facts, heading, hint, prose, stack, table } from "../parts/layout.js";
import { statusBadge } from "../parts/marks.js";
import { empty, loading, notice, problem } from "../parts/states.js";

/** @import { Outcome, Report } from "../gpu/corpus.js" */
/** @import { Group } from "../gpu/types.js" */
/** @import { Visit } from "../lib/dom.js" */

const LISTED_FAULTS = 8;

/** @type {Record<Group, string>} */
const GROUPS = {
  semantics: "Semantics",
  gemm: "GEMM",
  softmax: "Softmax",
  decode: "Decode",
  refusal: "Refusals",
};

/** @param {Visit} visit */
export async function browserPage({ signal }) {
  const summary = "Run the conformance corpus on your own GPU, with the very WGSL that the service uses.";
  const [top, adapter] = [heading("This browser", summary), await findAdapter()];
  if (typeof adapter === "string") return stack(top, notice("warning", "There is no WebGPU adapter", prose(adapter)));

  const { vendor, architecture, device, description, isFallbackAdapter } = adapter.info;
  const isSoftware = isFallbackAdapter || architecture === "swiftshader";
  const identity = { vendor, architecture, device, description, isSoftware, browser: navigator.userAgent };
  const sets = { workgroup: "workgroup: for GPUs", invocation: "invocation: for software" };
  const kernels = select(sets, isSoftware ? "invocation" : "workgroup");
  const advice = "GEMMs, softmax, small decodes, refusals and WGSL's integer semantics, compared byte for byte.";
  const result = stack(h("div", { class: "card" }, empty("The corpus has not run yet", advice)));
  /** @type {AbortController | undefined} */
  let running;

  const runOrStop = async () => {
    if (running) return running.abort();
    const stopped = AbortSignal.any([signal, (running = new AbortController()).signal]);
    [start.textContent, kernels.disabled] = ["Stop", true];
    fill(result, h("div", { class: "card" }, loading("Compiling the shaders")));
    /** @type {Report | undefined} */
    let report;
    /** @type {Node | undefined} */
    let trouble;
    try {
      for await (report of runCorpus(kernels.value, stopped)) refresh(result, progress(report), tally(report));
    } catch (error) {
      trouble = stopped.aborted ? notice("warning", "Stopped") : problem(error, runOrStop);
    }
    fill(result, trouble, report && [verdict(report), tally(report), cases(report, identity)]);
    [start.textContent, kernels.disabled, running] = ["Run the corpus", false, undefined];
  };
  const start = button("Run the corpus", runOrStop, "primary");
  const about = facts({
    Vendor: vendor || "Not disclosed",
    Architecture: architecture,
    Device: [device, description].filter(Boolean).join(" "),
    Kind: isSoftware ? "Software, on the CPU" : "Hardware",
    "Largest buffer": si(adapter.limits.maxBufferSize, "B"),
  });
  const note = hint("The service sends the launches and the expected bytes. Nothing is sent back.");
  const side = card("Adapter", about, field("Kernels", kernels), start, note);
  return stack(top, h("div", { class: "workbench mirrored" }, side, result));
}

/**
 * @param {Outcome[]} outcomes
 * @param {Outcome["state"][]} states
 */
const having = (outcomes, ...states) => outcomes.filter(({ state }) => states.includes(state));

/** @param {Report} report */
function progress({ listsDone, lists, outcomes }) {
  const meter = h("progress", { value: listsDone, max: lists, "aria-label": "Progress" });
  return h("div", { class: "card" }, meter, hint(`${counted(outcomes.length, "case")} so far`));
}

/** @param {Report} report */
function verdict({ outcomes, listsDone, lists }) {
  const [wrong, failed, harmless] = [
    having(outcomes, "mismatch"),
    having(outcomes, "failed"),
    having(outcomes, "differs"),
  ];
  /** @param {Outcome[]} faults */
  const list = (faults) => {
    // One lost device or broken shader fails many cases in the same words.
    const distinct = [...Map.groupBy(faults, ({ detail }) => detail).values()].slice(0, LISTED_FAULTS);
    return distinct.map(([{ name, detail = "" }, ...others]) =>
      h("p", {}, h("strong", {}, name), others.length > 0 && ` and ${others.length} more`, ": ", prose(detail)),
    );
  };
  const isClean = wrong.length + failed.length === 0;
  const passed = `${counted(having(outcomes, "passed").length, "case")} passed, with no mismatch and no device error.`;
  return stack(
    isClean && listsDone === lists && notice("good", "This adapter gives the bits of the reference", passed),
    wrong.length > 0 && notice("bad", counted(wrong.length, "mismatch", "mismatches"), list(wrong)),
    failed.length > 0 && notice("bad", `Device errors in ${counted(failed.length, "case")}`, list(failed)),
    harmless.length > 0 &&
      notice("warning", "Differences from the WGSL specification that no kernel relies on", list(harmless)),
    listsDone < lists && hint(`The run is incomplete: ${counted(lists - listsDone, "case")} did not run.`),
  );
}

/** @param {Report} report */
function tally({ outcomes, launches, compilations, kernels }) {
  const rows = Object.entries(GROUPS).map(([group, label]) => {
    const own = outcomes.filter((outcome) => outcome.group === group);
    const counts = [own, having(own, "passed"), having(own, "mismatch", "differs"), having(own, "failed")];
    return [label, ...counts.map(({ length }) => whole(length))];
  });
  const early = outcomes.filter(({ ranOnDevice }) => !ranOnDevice).length;
  return card(
    "Counts",
    table("Counts", ["Group", ">Cases", ">Passed", ">Differ", ">Errors"], rows),
    hint(
      `${counted(launches, "launch", "launches")} of ${counted(compilations, `${kernels} shader`)}, compiled by this browser. `,
      early > 0 &&
        `The service refuses ${counted(early, "input")} before any launch, which says nothing of the adapter.`,
    ),
  );
}

/**
 * @param {Report} report
 * @param {object} adapter
 */
function cases(report, adapter) {
  const rows = report.outcomes.map(({ name, state, ranOnDevice }) => [
    name,
    statusBadge(state),
    ranOnDevice ? "adapter" : "service",
  ]);
  const save = () => download("webgpu-conformance.json", JSON.stringify({ adapter, ...report }, null, 2));
  const all = disclosure("Every case", table("Cases", ["Case", "Result", "Decided by"], rows));
  return h("div", { class: "card" }, all, h("div", { class: "row" }, button("Download the report", save)));
}
