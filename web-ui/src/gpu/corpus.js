// Runs the conformance corpus on the browser's adapter, and judges each case byte for byte.

import { request } from "../lib/api.js";
import { fromBase64, sha256, toHex } from "../lib/bytes.js";
import { messageOf } from "../lib/format.js";
import { Driver } from "./driver.js";

/** @import { Bytes } from "../lib/bytes.js" */
/** @import { Check, Group, Index, LaunchList } from "./types.js" */

/**
 * @typedef {object} Outcome
 * @property {string} name
 * @property {Group} group
 * @property {"passed" | "mismatch" | "differs" | "failed"} state Only a case that no kernel relies on `differs`.
 * @property {boolean} ranOnDevice False if the service refused the input before any launch.
 * @property {string} [detail]
 */

/**
 * @typedef {object} Report
 * @property {string} kernels
 * @property {string} corpusDigest
 * @property {Outcome[]} outcomes
 * @property {number} listsDone
 * @property {number} lists
 * @property {number} launches
 * @property {number} compilations
 */

const PACKED_DOT = "packed_4x8_integer_dot_product";

/** The adapter, or why there is none that can run the kernels. */
export async function findAdapter() {
  if (!isSecureContext)
    return "Browsers offer WebGPU only over HTTPS or on localhost. Reach the service in one of those ways.";
  if (!navigator.gpu)
    return "This browser has no WebGPU, or has it turned off. Try a recent Chrome, Edge, Firefox or Safari.";
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    return (
      "WebGPU is here, but it offers no adapter. Hardware acceleration may be off, or the driver may be on the " +
      "browser's block list. In Chromium, `chrome://gpu` says which, and `--enable-unsafe-webgpu` allows a software adapter."
    );
  }
  return navigator.gpu.wgslLanguageFeatures?.has(PACKED_DOT)
    ? adapter
    : `This browser's WGSL lacks \`${PACKED_DOT}\`, which the kernels need. Try a newer version.`;
}

/**
 * Gives the report so far after each list. It ends early if the device is lost.
 * @param {string} kernels
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Report>}
 */
export async function* runCorpus(kernels, signal) {
  const read = async (path = "") => (await request(`v1/conformance/${kernels}${path}`, { signal })).json();
  /** @type {Index} */
  const { shaders, lists, corpus_digest } = await read();
  // An adapter gives only one device, so each run asks for its own.
  const adapter = await findAdapter();
  if (typeof adapter === "string") throw new Error(adapter);
  const device = await adapter.requestDevice();
  const driver = new Driver(device, shaders);
  /** @type {Outcome[]} */
  const outcomes = [];
  try {
    for (const [number, group] of lists.entries()) {
      outcomes.push(...(await runList(driver, await read(`/${number}`), group)));
      const { launches, compilations, loss } = driver;
      const counts = { listsDone: number + 1, lists: lists.length, launches, compilations };
      yield { kernels, corpusDigest: corpus_digest, outcomes, ...counts };
      if (loss) return;
    }
  } finally {
    device.destroy();
  }
}

/**
 * @param {Driver} driver
 * @param {LaunchList} list
 * @param {Group} group
 * @returns {Promise<Outcome[]>}
 */
async function runList(driver, list, group) {
  const common = { group, ranOnDevice: list.refused === null };
  let output;
  try {
    output = await driver.run(list);
  } catch (error) {
    return list.checks.map(({ name }) => ({ name, ...common, state: "failed", detail: messageOf(error) }));
  }
  return Promise.all(
    list.checks.map(async ({ name, required, offset, size_bytes, expected, note }) => {
      const found = await difference(expected, output.slice(offset, offset + size_bytes), list.refused);
      if (!found) return { name, ...common, state: "passed" };
      return { name, ...common, state: required ? "mismatch" : "differs", detail: note ? `${found}; ${note}` : found };
    }),
  );
}

/**
 * @param {Check["expected"]} expected
 * @param {Bytes} output
 * @param {string | null} refused
 */
async function difference(expected, output, refused) {
  if ("refusal" in expected) {
    // The one refusal that rests on a device's work is a float32 result that has overflowed.
    const code = refused ?? (new Float32Array(output.buffer).every(Number.isFinite) ? null : "non_finite");
    return code !== expected.refusal && `it gave ${code ?? "an output"}, expected the refusal ${expected.refusal}`;
  }
  if (refused !== null) return `it was refused as ${refused}`;
  if ("sha256" in expected) {
    const actual = toHex(await sha256(output));
    return actual !== expected.sha256 && `the output's SHA-256 is ${actual}, expected ${expected.sha256}`;
  }
  const wanted = fromBase64(expected.base64);
  if (wanted.length !== output.length || output.length === 0) {
    return `the output has ${output.length} bytes, expected ${wanted.length} and at least one`;
  }
  const first = wanted.findIndex((byte, index) => byte !== output[index]);
  const word = (/** @type {Bytes} */ bytes) => `0x${toHex(bytes.slice(first & ~3, (first & ~3) + 4).reverse())}`;
  return first >= 0 && `word ${first >> 2} is ${word(output)}, expected ${word(wanted)}`;
}
