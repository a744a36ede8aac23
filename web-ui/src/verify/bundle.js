// Reads a Sigstore bundle of the one shape that joulemux writes, and refuses anything with two readings.

import { fromBase64, toBase64 } from "../lib/bytes.js";
import { isObject, parseJson } from "./json.js";

/** @import { Bytes } from "../lib/bytes.js" */

/**
 * @typedef {object} Statement
 * @property {[{ name: string, digest: { sha256: string } }]} subject
 * @property {string} predicateType
 * @property {Record<string, any>} predicate
 */

export const JOB_RECEIPT = "urn:joulemux:receipt:v1";
export const PAYLOAD_TYPE = "application/vnd.in-toto+json";
export const LEAF = { kind: "hashedrekord", version: "0.0.2" };

/**
 * Checks the shape, and no signature. A job's response gives the bundle that it holds.
 * @param {Bytes} bytes
 */
export function parseBundle(bytes) {
  const file = parseJson(bytes);
  const isFromResponse = isObject(file) && "receipt" in file;
  const bundle = isFromResponse ? file.receipt : file;
  const entry = {
    logIndex: decimal,
    logId: { keyId: hash },
    kindVersion: LEAF,
    canonicalizedBody: base64,
    inclusionProof: { logIndex: decimal, rootHash: hash, treeSize: decimal, hashes, checkpoint: { envelope: text } },
  };
  checkShape(bundle, "", {
    mediaType: "application/vnd.dev.sigstore.bundle.v0.3+json",
    verificationMaterial: { publicKey: { hint: text }, tlogEntries: [entry] },
    dsseEnvelope: { payload: base64, payloadType: PAYLOAD_TYPE, signatures: [{ sig: base64, keyid: text }] },
  });
  const { publicKey, tlogEntries } = bundle.verificationMaterial;
  const [{ logIndex, logId, canonicalizedBody, inclusionProof: proof }] = tlogEntries;
  const [{ sig, keyid }] = bundle.dsseEnvelope.signatures;
  if (publicKey.hint !== keyid) throw new Error("publicKey.hint is not the signature's keyid");
  if (logIndex !== proof.logIndex)
    throw new Error(`logIndex is ${logIndex} in the entry and ${proof.logIndex} in its proof`);
  return {
    isFromResponse,
    payload: fromBase64(bundle.dsseEnvelope.payload),
    signature: fromBase64(sig),
    keyId: String(keyid),
    logId: fromBase64(logId.keyId),
    leaf: fromBase64(canonicalizedBody),
    index: BigInt(logIndex),
    treeSize: BigInt(proof.treeSize),
    root: fromBase64(proof.rootHash),
    proof: /** @type {string[]} */ (proof.hashes).map(fromBase64),
    note: String(proof.checkpoint.envelope),
  };
}

/**
 * @param {Bytes} payload
 * @returns {Statement}
 */
export function parseStatement(payload) {
  const statement = parseJson(payload);
  checkShape(statement, "", {
    _type: "https://in-toto.io/Statement/v1",
    subject: [{ name: text, digest: { sha256: hexHash } }],
    predicateType: text,
    predicate: (/** @type {unknown} */ value) => isObject(value) || "an object",
  });
  return statement;
}

/**
 * @param {any} value
 * @param {string} path
 * @param {any} shape A constant, a test that gives `true` or what it wanted, or an array or object of shapes.
 */
function checkShape(value, path, shape) {
  const name = path.slice(1) || "it";
  if (value === undefined) throw new Error(`${name} is missing`);
  if (typeof shape !== "object") {
    const wanted = typeof shape === "function" ? shape(value) : value === shape || JSON.stringify(shape);
    if (wanted !== true) throw new Error(`${name} is not ${wanted}`);
  } else if (Array.isArray(shape)) {
    if (!Array.isArray(value) || value.length !== 1) throw new Error(`${name} is not a list of one`);
    checkShape(value[0], `${path}[0]`, shape[0]);
  } else {
    if (!isObject(value)) throw new Error(`${name} is not an object`);
    for (const key of Object.keys(shape)) checkShape(value[key], `${path}.${key}`, shape[key]);
    const unknown = Object.keys(value).find((key) => !Object.hasOwn(shape, key));
    if (unknown !== undefined) throw new Error(`${name} has the unknown field ${JSON.stringify(unknown.slice(0, 80))}`);
  }
}

/** @typedef {(value: any) => true | string} Test */

/** @type {Test} */
const text = (value) => typeof value === "string" || "a string";

/** @type {Test} */
const decimal = (value) => (typeof value === "string" && /^(0|[1-9]\d{0,18})$/.test(value)) || "a plain decimal number";

/** @type {Test} */
const hexHash = (value) => (typeof value === "string" && /^[0-9a-f]{64}$/i.test(value)) || "a SHA-256 in hex";

/** @type {Test} */
const base64 = (value) => strictBase64(value) !== undefined || "padded standard base64";

/** @type {Test} */
const hash = (value) => strictBase64(value)?.length === 32 || "a hash in base64";

/** @type {Test} */
const hashes = (value) => (Array.isArray(value) && value.every((item) => hash(item) === true)) || "a list of hashes";

/**
 * The bytes, if `value` is their only spelling.
 * @param {any} value
 */
export function strictBase64(value) {
  try {
    const bytes = fromBase64(value);
    return toBase64(bytes) === value ? bytes : undefined;
  } catch {
    return undefined;
  }
}
