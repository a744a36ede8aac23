// A receipt for people: how its checks went, and what it claims.

import { h } from "../lib/dom.js";
import { counted, localTime, tensorType } from "../lib/format.js";
import { JOB_RECEIPT } from "../verify/bundle.js";
import { meterName } from "./fabric-card.js";
import { energyParts, jobFigures } from "./job.js";
import { card, disclosure, facts, hint, stack } from "./layout.js";
import { fabricName, operationName, statusBadge, stepCounts } from "./marks.js";
import { notice } from "./states.js";

/** @import { Claims, TensorSummary } from "../lib/types.js" */
/** @import { Statement } from "../verify/bundle.js" */
/** @import { Verdict } from "../verify/verify.js" */

/**
 * @param {Verdict} verdict
 * @param {string} keys Whose keys were trusted.
 * @param {boolean} showsSteps Whether to list the steps even if none failed.
 */
export function verdictView({ steps, place, isFromResponse }, keys, showsSteps) {
  const items = steps.map(({ name, state, detail }) =>
    h(
      "li",
      { class: state },
      h("strong", {}, name),
      h("span", { class: "unseen" }, ` ${state}: `),
      h("span", {}, detail),
    ),
  );
  const [list, failed] = [h("ol", { class: "steps" }, items), steps.find(({ state }) => state === "failed")];
  if (failed) return notice("bad", `The ${failed.name.toLowerCase()} check failed`, list);
  const passed = steps.filter(({ state }) => state === "passed");
  return notice(
    "good",
    `Verified in this browser, with ${keys}`,
    h("p", {}, `It is ${place}. That shows who made these claims and logged them, not that they are true.`),
    isFromResponse && h("p", {}, "What follows comes from the receipt. A response's warnings are not signed."),
    showsSteps ? list : disclosure(`${counted(passed.length, "check")} passed`, list),
  );
}

/** @param {Statement} statement */
export function claimView(statement) {
  const signed = h("pre", { tabindex: 0 }, JSON.stringify(statement, null, 2));
  const [{ name, digest }] = statement.subject;
  const subject = [`${name} `, h("code", {}, `sha256:${digest.sha256}`)];
  if (statement.predicateType !== JOB_RECEIPT) {
    return card("A log entry that is not a job's", facts({ Type: statement.predicateType, Subject: subject }), signed);
  }
  /** @type {Claims} */
  const claims = statement.predicate;
  const { fabric, route, energy, timing } = claims;
  return stack(
    fabric && route && energy && timing && jobFigures({ fabric, route, energy, timing }),
    h("div", { class: "pair" }, card("Job", jobFacts(claims, subject)), card("Devices", devices(claims))),
    energy && energyParts(energy),
    h("div", { class: "card" }, disclosure("The signed statement", signed)),
  );
}

/**
 * @param {Claims} claims
 * @param {(Node | string)[]} subject
 */
function jobFacts(claims, subject) {
  const { op, status, error, cross_check, steps, prompt_tokens, finished_at, output } = claims;
  /** @param {TensorSummary} tensor */
  const describe = (tensor) => [`${tensorType(tensor)} `, h("code", {}, tensor.digest)];
  const inputs = Object.entries(claims.inputs ?? {}).map(([name, tensor]) => [`Operand ${name}`, describe(tensor)]);
  return facts({
    Operation: op && operationName(op),
    Status: status && [statusBadge(status), error && ` ${error.code}`],
    Finished: finished_at && localTime(finished_at),
    Caller: claims.caller,
    Nonce: claims.nonce,
    Model: claims.model?.name,
    Prompt: prompt_tokens !== undefined && counted(prompt_tokens, "token"),
    Steps: steps && h("div", { class: "row" }, stepCounts(steps)),
    ...Object.fromEntries(inputs),
    Output: output && tensorType(output),
    Subject: subject,
    "Cross-check": cross_check && `${cross_check.fabric} ${cross_check.agreed ? "gave the same bits" : "disagreed"}`,
    Software: claims.software,
  });
}

/** @param {Claims} claims */
function devices({ fabrics = [], failures = [] }) {
  if (fabrics.length === 0) return hint("The job reached no device.");
  return fabrics.map(({ id, device, driver, meter }) => {
    const faults = failures.filter(({ fabric }) => fabric === id).map(({ error }) => error);
    const details = facts({ Device: device, Driver: driver, Meter: meterName(meter), Failed: faults.join("; ") });
    return [h("h3", {}, fabricName(id)), details];
  });
}
