// Reads JSON as `joulemux verify` does: with one reading only, and with 64-bit integers kept whole.

/** @import { Bytes } from "../lib/bytes.js" */

const STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;
const STRING_AND_COLON = new RegExp(String.raw`${STRING}\s*(:?)`, "g");
const STRING_OR_NUMBER = new RegExp(String.raw`${STRING}|(-?\d[\d.eE+-]*)`, "g");

/** @param {unknown} value */
export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/**
 * `JSON.parse` alone would keep the last of two equal keys, where another parser keeps the first.
 * @param {Bytes} bytes
 */
export function parseJson(bytes) {
  let source, value;
  // The reviver also meets the root, which has no key in the text.
  let keptKeys = -1;
  try {
    source = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    value = JSON.parse(source, function (_, child) {
      keptKeys += Array.isArray(this) ? 0 : 1;
      // Half of a surrogate pair would be hashed as if it were U+FFFD.
      if (typeof child === "string" && !child.isWellFormed()) throw new Error("a string is not Unicode");
      return child;
    });
  } catch (cause) {
    throw new Error("it is not valid JSON", { cause });
  }
  const writtenKeys = [...source.matchAll(STRING_AND_COLON)].filter(([, colon]) => colon).length;
  if (writtenKeys !== keptKeys) throw new Error("an object in it repeats a key");
  return value;
}

/**
 * Like `parseJson`, but an integer is a `bigint`, since a `number` cannot tell 2^53 from 2^53 + 1.
 * @param {Bytes} bytes
 */
export function parseExactJson(bytes) {
  const rounded = parseJson(bytes);
  const source = new TextDecoder().decode(bytes);
  const quoted = source.replace(STRING_OR_NUMBER, (token, number) => (number ? `"${number}"` : token));
  return withExactIntegers(rounded, JSON.parse(quoted));
}

/**
 * @param {any} value
 * @param {any} spelled The same value, with each number as the string that spells it.
 * @returns {any}
 */
function withExactIntegers(value, spelled) {
  // A `bigint` has no negative zero.
  if (typeof value === "number") return /^(0|-?[1-9]\d*)$/.test(spelled) ? BigInt(spelled) : value;
  if (Array.isArray(value)) return value.map((item, index) => withExactIntegers(item, spelled[index]));
  if (!isObject(value)) return value;
  return Object.fromEntries(Object.keys(value).map((key) => [key, withExactIntegers(value[key], spelled[key])]));
}

/**
 * Whether two parsed values are the same, whatever the order of their keys.
 * @param {any} one
 * @param {any} other
 * @returns {boolean}
 */
export function isSame(one, other) {
  const areAlike = Array.isArray(one) ? Array.isArray(other) : isObject(one) && isObject(other);
  if (!areAlike) return one === other;
  const keys = Object.keys(one);
  if (keys.length !== Object.keys(other).length) return false;
  return keys.every((key) => Object.hasOwn(other, key) && isSame(one[key], other[key]));
}
