// Checks a bundle or a response with WebCrypto, in the steps of `joulemux verify`. It does not judge the signed figures.

import { concat, equal, sha256, toBase64, utf8 } from "../lib/bytes.js";
import { messageOf } from "../lib/format.js";
import { JOB_RECEIPT, LEAF, PAYLOAD_TYPE, parseBundle, parseStatement, strictBase64 } from "./bundle.js";
import { parseExactJson } from "./json.js";
import { findKeys } from "./keys.js";
import { checkFields, checkOutput, checkSubject, hasOutput } from "./response.js";

/** @import { Bytes } from "../lib/bytes.js" */
/** @import { Statement } from "./bundle.js" */
/** @import { TrustedLog } from "./keys.js" */

/**
 * @typedef {object} Step
 * @property {string} name
 * @property {"passed" | "failed" | "unchecked"} state
 * @property {string} detail What was shown, what is wrong, or why it was not checked.
 */

/**
 * @typedef {object} Verdict
 * @property {Step[]} steps They end at the first that fails.
 * @property {Statement} [statement] Present only if no step failed.
 * @property {string} [place] Where it is in which log.
 * @property {boolean} [isFromResponse]
 */

const STEPS = {
  Format: "The file is a bundle, with no missing, unknown or repeated field",
  Key: "Its log and its signing key are trusted",
  Signature: "That key signed the payload (ECDSA P-256)",
  Statement: "The payload is an in-toto statement with one subject",
  Leaf: "The log's entry records this payload, signature and key",
  Checkpoint: "The log's key signed the checkpoint (Ed25519)",
  "Inclusion proof": "The proof leads from the entry to the checkpoint's root",
  "Key range": "The signing key was in use at that entry",
  Response: "The response's energy, route, timing and other shared fields are the signed ones",
  Output: "The values or the text are what the receipt is for",
};

/** Why a step was not made. */
const UNCHECKED = {
  "Key range": "the keys came without their ranges; add ranges.json",
  Output: "its values were not given; verify the response or the output file",
  Figures: "only joulemux verify checks that the signed energy, times and route follow from their evidence",
};

/** Why this browser cannot check a receipt, if it cannot. */
export async function obstacle() {
  if (!isSecureContext) return "Browsers offer WebCrypto only over HTTPS or on localhost.";
  return crypto.subtle.generateKey("Ed25519", false, ["sign", "verify"]).then(
    () => undefined,
    () => "Its WebCrypto has no Ed25519. Use a newer browser.",
  );
}

/**
 * @param {Bytes} file A bundle, or a job's response that holds one.
 * @param {TrustedLog[]} trust
 * @param {Bytes} [output]
 * @returns {Promise<Verdict>}
 */
export async function verify(file, trust, output) {
  /** @type {Step[]} */
  const steps = [];
  /** @type {<Result>(name: keyof typeof STEPS, check: () => Result | Promise<Result>) => Promise<Result>} */
  const step = async (name, check) => {
    /** @type {Step} */
    const record = { name, state: "failed", detail: STEPS[name] };
    steps.push(record);
    const result = await check();
    record.state = "passed";
    return result;
  };
  /** @param {keyof typeof UNCHECKED} name */
  const leave = (name) => steps.push({ name, state: "unchecked", detail: `Not checked: ${UNCHECKED[name]}` });
  try {
    const bundle = await step("Format", () => parseBundle(file));
    const { payload, signature, index, isFromResponse } = bundle;
    const { log, signer } = await step("Key", () => findKeys(trust, bundle.logId, bundle.keyId));
    const signed = concat(utf8(`DSSEv1 ${PAYLOAD_TYPE.length} ${PAYLOAD_TYPE} ${payload.length} `), payload);
    await step("Signature", () => checkSignature(signer, signed, signature));
    const statement = await step("Statement", () => parseStatement(payload));
    await step("Leaf", () => checkLeaf(bundle.leaf, signer.der, signed, signature));
    const head = await step("Checkpoint", () => openCheckpoint(bundle.note, log));
    await step("Inclusion proof", () => checkInclusion(bundle, head));
    const { range } = signer;
    if (range) await step("Key range", () => checkRange(index, range));
    else leave("Key range");

    const exactStatement = parseExactJson(payload);
    const response = isFromResponse ? parseExactJson(file) : {};
    if (isFromResponse) await step("Response", () => checkFields(response, exactStatement));
    if (output || hasOutput(response)) {
      await step("Output", async () => {
        if (hasOutput(response)) await checkOutput(response, exactStatement);
        if (output) await checkSubject("the output file", output, statement);
      });
    } else if (statement.predicateType === JOB_RECEIPT && !statement.predicate.error) {
      leave("Output");
    }
    leave("Figures");
    return { steps, statement, isFromResponse, place: `entry ${index} of the log ${log.origin}` };
  } catch (error) {
    const failed = steps.find(({ state }) => state === "failed");
    if (!failed) throw error;
    failed.detail = messageOf(error);
    return { steps };
  }
}

/**
 * @param {unknown} condition
 * @param {string} fault
 * @returns {asserts condition}
 */
function demand(condition, fault) {
  if (!condition) throw new Error(fault);
}

/**
 * WebCrypto wants r and s side by side, and the envelope has them in DER.
 * @param {{ id: string, key: CryptoKey }} signer
 * @param {Bytes} signed
 * @param {Bytes} der
 */
async function checkSignature({ id, key }, signed, der) {
  const padded = (/** @type {Bytes} */ integer) => concat(new Uint8Array(32), integer).slice(-32);
  const [r, s] = [padded(der.slice(4, 4 + der[3])), padded(der.slice(6 + der[3]))];
  const body = concat(derInteger(r), derInteger(s));
  demand(equal(der, concat([0x30, body.length], body)), "the signature is not in DER");
  const isValid = await crypto.subtle.verify({ name: "ECDSA", hash: "SHA-256" }, key, concat(r, s), signed);
  demand(isValid, `the key ${id} did not sign this payload`);
}

/** @param {Bytes} value */
function derInteger(value) {
  const digits = value.subarray(value.findIndex(Boolean));
  const content = concat(digits[0] & 0x80 ? [0] : [], digits);
  return concat([0x02, content.length], content);
}

/**
 * The leaf is compared byte for byte, so its keys are in sorted order.
 * @param {Bytes} leaf
 * @param {Bytes} keyDer
 * @param {Bytes} signed
 * @param {Bytes} signature
 */
async function checkLeaf(leaf, keyDer, signed, signature) {
  const verifier = { keyDetails: "PKIX_ECDSA_P256_SHA_256", publicKey: { rawBytes: toBase64(keyDer) } };
  const hashedRekordV002 = {
    data: { algorithm: "SHA2_256", digest: toBase64(await sha256(signed)) },
    signature: { content: toBase64(signature), verifier },
  };
  const expected = JSON.stringify({ apiVersion: LEAF.version, kind: LEAF.kind, spec: { hashedRekordV002 } });
  demand(equal(leaf, utf8(expected)), "the logged entry is for another payload, signature or key");
}

/**
 * Reads a signed note. Well-formed lines from other keys are passed over, since witnesses may add their own.
 * @param {string} note
 * @param {TrustedLog} log
 */
async function openCheckpoint(note, { origin, id, key }) {
  const blankLine = note.indexOf("\n\n");
  demand(blankLine >= 0 && note.endsWith("\n"), "it is not a signed note");
  const body = note.slice(0, blankLine + 1);
  const lines = note.slice(blankLine + 2, -1).split("\n");
  const signatures = lines.flatMap((line) => {
    const [, name, encoded] = /^— ([^\s+\p{Cc}]+) (\S+)$/u.exec(line) ?? [];
    const bytes = strictBase64(encoded);
    demand(bytes && bytes.length > 4, "one of its signature lines is malformed");
    return name === origin && equal(bytes.subarray(0, 4), id.subarray(0, 4)) ? [bytes.slice(4)] : [];
  });
  demand(signatures.length === 1, `it has ${signatures.length} signatures by ${origin}, not one`);
  const isValid = await crypto.subtle.verify("Ed25519", key, signatures[0], utf8(body));
  demand(isValid, `its signature by ${origin} does not match its text`);
  const [, name, size, root] = /^(.+)\n(0|[1-9]\d*)\n(.+)\n$/.exec(body) ?? [];
  demand(name === origin, `it does not give the origin, size and root of ${origin}`);
  return { size: BigInt(size), root };
}

/**
 * RFC 9162, section 2.1.3.2.
 * @param {ReturnType<typeof parseBundle>} bundle
 * @param {{ size: bigint, root: string }} head
 */
async function checkInclusion({ leaf, index, proof, treeSize, root }, head) {
  demand(treeSize === head.size && toBase64(root) === head.root, "its treeSize or rootHash is not the checkpoint's");
  const misfit = `${proof.length} hashes cannot prove entry ${index} in a tree of ${treeSize}`;
  demand(index < treeSize, misfit);
  let [hash, node, last] = [await sha256([0], leaf), index, treeSize - 1n];
  for (const sibling of proof) {
    demand(last > 0n, misfit);
    // The last node of a level may have no sibling, and then moves up unchanged.
    while (node === last && node % 2n === 0n) [node, last] = [node / 2n, last / 2n];
    hash = await (node % 2n === 1n ? sha256([1], sibling, hash) : sha256([1], hash, sibling));
    [node, last] = [node / 2n, last / 2n];
  }
  demand(last === 0n, misfit);
  demand(equal(hash, root), `its hashes do not lead from entry ${index} to the checkpoint's root`);
}

/**
 * @param {bigint} index
 * @param {{ first: number, last: number }} range
 */
function checkRange(index, { first, last }) {
  demand(index >= first, `the key signed entry ${index}, but came into use at ${first}`);
  demand(index <= last, `the key signed entry ${index}, but was retired at ${last}`);
}
