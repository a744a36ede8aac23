// Compares a job's response with its receipt, as `engine/src/verification.rs` does.

import { sha256, toHex, utf8 } from "../lib/bytes.js";
import { JOB_RECEIPT } from "./bundle.js";
import { isObject, isSame, parseExactJson } from "./json.js";
import { outputToNpy } from "./npy.js";

/** @import { Bytes } from "../lib/bytes.js" */
/** @import { Statement } from "./bundle.js" */
/** @typedef {Record<string, any>} Fields An object from `parseExactJson`. */

/** A response may have one of these only if its receipt has it too. */
const ALWAYS_SIGNED = [
  ...["node", "attempt", "sent_by", "cross_check", "fabric", "route", "energy", "timing"],
  ...["steps", "reroutes", "cached_tokens"],
];

/** The fields of an output that holds no values, each with the signed field that it repeats. */
const NAMING_FIELDS = { dtype: "dtype", shape: "shape", digest: "digest", ref: "digest" };

/**
 * Checks the fields that a response shares with its receipt.
 * @param {Fields} response
 * @param {Statement} statement With exact integers.
 */
export function checkFields(response, statement) {
  checkIsOfJob(statement);
  const { predicate } = statement;
  const signedFields = Object.keys(predicate).filter((field) => field !== "output");
  for (const field of [...signedFields, ...ALWAYS_SIGNED]) compare(response, field, predicate[field]);
  if (response.transcript != null || response.output == null) return;
  if (predicate.output == null) throw new Error("it has an output, but not the transcript that vouches for it");
  if (!isObject(response.output)) throw new Error("its output is not an object");
  for (const [field, signedField] of Object.entries(NAMING_FIELDS)) {
    compare(response.output, field, predicate.output[signedField], `output.${field}`);
  }
}

/**
 * Whether a response holds its values or its text, and does not just name them.
 * @param {Fields} response
 */
export function hasOutput({ transcript, output }) {
  return transcript != null || Object.keys(output ?? {}).some((field) => !Object.hasOwn(NAMING_FIELDS, field));
}

/**
 * Checks the values or the text in a response that has passed `checkFields`.
 * @param {Fields} response
 * @param {Statement} statement With exact integers.
 */
export async function checkOutput(response, statement) {
  if (response.transcript != null) await checkTranscript(response, statement);
  else await checkSubject("the response's output", outputToNpy(response.output), statement);
}

/**
 * @param {string} what
 * @param {Bytes} bytes
 * @param {Statement} statement
 */
export async function checkSubject(what, bytes, statement) {
  checkIsOfJob(statement);
  const [actual, signed] = [toHex(await sha256(bytes)), statement.subject[0].digest.sha256.toLowerCase()];
  if (actual !== signed) throw new Error(`${what} has the SHA-256 ${actual}, but the receipt is for ${signed}`);
}

/** @param {Statement} statement */
function checkIsOfJob({ predicateType }) {
  if (predicateType !== JOB_RECEIPT) throw new Error("no output belongs to this entry, as it is not a job's receipt");
}

/**
 * @param {Fields} response
 * @param {Statement} statement
 */
async function checkTranscript(response, statement) {
  if (typeof response.transcript !== "string") throw new Error("the transcript is not a string");
  const bytes = utf8(response.transcript);
  await checkSubject("the transcript", bytes, statement);
  const transcript = parseExactJson(bytes);
  checkCounts(transcript, statement.predicate);
  compare(response, "output", transcript.output);
  compare(response, "salt", transcript.salt);
  compare(response, "seed", transcript.sampling.seed);
}

/**
 * Joules per token rest on these counts.
 * @param {Fields} transcript
 * @param {Fields} predicate
 */
function checkCounts({ prompt, output }, predicate) {
  const wasCancelled = output.finish_reason === "cancelled";
  /** @type {{ count: bigint }[]} */
  const runs = predicate.steps ?? [];
  const steps = runs.reduce((sum, { count }) => sum + count, 0n);
  const agreements = {
    prompt_tokens: predicate.prompt_tokens === BigInt(prompt.length),
    status: (predicate.status === "cancelled") === wasCancelled,
    steps: wasCancelled || steps === BigInt(Math.max(output.tokens.length, 1)),
  };
  for (const [field, agrees] of Object.entries(agreements)) {
    if (!agrees) throw new Error(`the receipt's ${field} is not what its transcript shows`);
  }
}

/**
 * A response may leave a field out.
 * @param {Fields} given
 * @param {string} field
 * @param {unknown} signed
 */
function compare(given, field, signed, name = field) {
  if (Object.hasOwn(given, field) && !isSame(given[field], signed ?? null)) {
    throw new Error(`its ${name} is not what was signed`);
  }
}
