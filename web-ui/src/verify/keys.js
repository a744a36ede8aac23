// The keys that the visitor trusts. A key inside a receipt is never one of them.

import { concat, equal, sha256, toBase64, toHex, utf8 } from "../lib/bytes.js";
import { messageOf } from "../lib/format.js";
import { strictBase64 } from "./bundle.js";

/** @import { Bytes } from "../lib/bytes.js" */
/** @import { PublishedKey, PublishedKeys } from "../lib/types.js" */
/** @typedef {Awaited<ReturnType<typeof trustLog>>} TrustedLog */

const ED25519 = 1;
const FIELD_PRIME = 2n ** 255n - 19n;

/**
 * @param {PublishedKeys} keys The answer of `GET /v1/keys`.
 * @returns {Promise<TrustedLog[]>}
 */
export function trustPublished(keys) {
  const nodes = [keys, ...keys.peers];
  return Promise.all(nodes.map((node) => trustLog(node.log_key, [...node.past_receipt_keys, node.receipt_key])));
}

/**
 * Takes a saved `GET /v1/keys`, or one log's files from `joulemux keys export`.
 * @param {File[]} files
 * @returns {Promise<TrustedLog[]>}
 */
export async function trustFiles(files) {
  const texts = await Promise.all(files.map(async (file) => (await file.text()).trim()));
  const pems = texts.filter((text) => text.startsWith("-----BEGIN"));
  const noteKeys = [...new Set(texts.filter((text) => /^[^\s+{[]+\+\w{8}\+\S+$/.test(text)))];
  const published = texts.find((text) => text.startsWith("{") && text.includes('"log_key"'));
  const ranges = texts.find((text) => text.startsWith("[") && text.includes('"first_index"'));
  try {
    if (published && pems.length + noteKeys.length > 0)
      throw new Error("give a copy of /v1/keys or key files, not both");
    if (published) return await trustPublished(JSON.parse(published));
    if (noteKeys.length !== 1 || pems.length === 0) {
      throw new Error("give one log.vkey and its receipt.pem, which `joulemux keys export` writes");
    }
    if (!ranges) return [await trustLog(noteKeys[0], pems)];
    /** @type {PublishedKey[]} */
    const keys = JSON.parse(ranges);
    const given = keys.filter(({ pem }) => pems.some((other) => pemBody(other) === pemBody(pem)));
    return [await trustLog(noteKeys[0], given)];
  } catch (cause) {
    throw new Error(`These keys cannot be used: ${messageOf(cause)}.`, { cause });
  }
}

/**
 * @param {string} noteKey `<origin>+<short id>+<base64 of the algorithm and the key>`
 * @param {(PublishedKey | string)[]} receiptKeys A PEM file alone does not say which entries its key may sign.
 */
async function trustLog(noteKey, receiptKeys) {
  const [, origin, shortId, encoded] = /^([^+]+)\+([^+]+)\+(.+)$/.exec(noteKey) ?? [];
  const bytes = strictBase64(encoded);
  if (bytes?.length !== 33 || bytes[0] !== ED25519) throw new Error("the log key is not an Ed25519 note key");
  const [id, point] = [await sha256(utf8(`${origin}\n`), bytes), bytes.slice(1)];
  if (toHex(id.subarray(0, 4)) !== shortId) throw new Error("the log key's id does not match its origin and key");
  if (hasSmallOrder(point)) throw new Error("the log key has small order, so anyone could sign with it");
  const key = await crypto.subtle.importKey("raw", point, "Ed25519", false, ["verify"]);
  return { origin, id, key, receiptKeys: await Promise.all(receiptKeys.map(trustReceiptKey)) };
}

/**
 * Browsers differ on such keys. The factors vanish at the y of the points of order 4, of order 1
 * and 2, and of order 8.
 * @param {Bytes} point
 */
function hasSmallOrder(point) {
  const y = BigInt(`0x${toHex(point.toReversed())}`) % 2n ** 255n;
  return (y * (y ** 2n - 1n) * (121665n * y ** 4n - 243332n * y ** 2n + 121666n)) % FIELD_PRIME === 0n;
}

/** @param {string} pem */
const pemBody = (pem) => pem.replace(/-----(BEGIN|END) PUBLIC KEY-----|\s/g, "");

/** @param {PublishedKey | string} given */
async function trustReceiptKey(given) {
  const pem = typeof given === "string" ? given : given.pem;
  const range =
    typeof given === "string" ? undefined : { first: given.first_index, last: given.last_index ?? Infinity };
  const der = strictBase64(pemBody(pem)) ?? new Uint8Array();
  const key = await crypto.subtle
    .importKey("spki", der, { name: "ECDSA", namedCurve: "P-256" }, true, ["verify"])
    .catch(() => {
      throw new Error("a receipt key is not a P-256 public key in PEM");
    });
  // A key's id is its OpenSSH fingerprint: the hash of these fields, each after its length.
  const fields = [
    utf8("ecdsa-sha2-nistp256"),
    utf8("nistp256"),
    new Uint8Array(await crypto.subtle.exportKey("raw", key)),
  ];
  const fingerprint = await sha256(...fields.map((field) => concat([0, 0, 0, field.length], field)));
  const id = `SHA256:${toBase64(fingerprint).replace(/=+$/, "")}`;
  return { id, key, der, range };
}

/**
 * @param {TrustedLog[]} trust
 * @param {Bytes} logId
 * @param {string} keyId
 */
export function findKeys(trust, logId, keyId) {
  const log = trust.find(({ id }) => equal(id, logId));
  if (!log) throw new Error("its log is not a trusted one; use the keys of the node that issued it");
  const signer = log.receiptKeys.find(({ id }) => id === keyId);
  if (!signer) throw new Error(`the key ${keyId.slice(0, 60)} is not trusted for the log ${log.origin}`);
  return { log, signer };
}
