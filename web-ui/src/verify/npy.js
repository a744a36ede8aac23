// Writes a response's output as the canonical .npy file, whose SHA-256 is the receipt's subject.

import { concat, utf8 } from "../lib/bytes.js";
import { strictBase64 } from "./bundle.js";

/** @import { Bytes } from "../lib/bytes.js" */

const FIELDS = ["dtype", "shape", "data", "base64", "ref", "digest"];

/** What a GEMM or a softmax gives. */
const DTYPES = new Map([
  ["int32", { descr: "<i4", encode: encodeInt32 }],
  ["float32", { descr: "<f4", encode: encodeFloat32 }],
]);
const VALUE_BYTES = 4;

/**
 * @param {Record<string, any>} output From `parseExactJson`, with a `dtype` and `shape` that were signed.
 * @returns {Bytes}
 */
export function outputToNpy(output) {
  const unknown = Object.keys(output).find((field) => !FIELDS.includes(field));
  if (unknown !== undefined)
    throw new Error(`the output has the unknown field ${JSON.stringify(unknown.slice(0, 80))}`);
  const dtype = DTYPES.get(output.dtype);
  const forms = [output.data, output.base64, output.ref].filter((form) => form != null);
  if (!dtype || !output.shape || forms.length !== 1 || output.ref != null) {
    throw new Error("the output is not {dtype, shape, data}, {dtype, shape, base64} or {ref}");
  }
  /** @type {number[]} */
  const shape = output.shape.map(Number);
  const bytes = output.data != null ? dtype.encode(flatten(output.data, shape)) : decodeBase64(output.base64);
  const [given, needed] = [bytes.length / VALUE_BYTES, shape.reduce((count, size) => count * size, 1)];
  if (given !== needed) throw new Error(`the output's shape needs ${needed} values, but it has ${given}`);
  return concat(header(dtype.descr, shape), bytes);
}

/**
 * The numbers of a flat list, or of lists that are nested as the shape says.
 * @param {unknown} data
 * @param {number[]} shape
 */
function flatten(data, shape) {
  const isFlat = Array.isArray(data) && !Array.isArray(data[0]);
  let items = [data];
  for (const size of isFlat ? [data.length] : shape) {
    const fits = items.every((item) => Array.isArray(item) && item.length === size);
    if (!fits) throw new Error("the output's lists do not follow its shape");
    items = items.flat();
  }
  const areNumbers = items.every((item) => typeof item === "number" || typeof item === "bigint");
  if (!areNumbers) throw new Error("the output's data holds something that is not a number");
  return items.map(Number);
}

/** @param {number[]} numbers */
function encodeInt32(numbers) {
  const view = new DataView(new ArrayBuffer(numbers.length * VALUE_BYTES));
  numbers.forEach((number, index) => {
    // `setInt32` would drop a fraction, or the bits above the 32nd.
    if ((number | 0) !== number) throw new Error(`the output has the value ${number}, which int32 cannot hold`);
    view.setInt32(index * VALUE_BYTES, number, true);
  });
  return new Uint8Array(view.buffer);
}

/** @param {number[]} numbers */
function encodeFloat32(numbers) {
  const view = new DataView(new ArrayBuffer(numbers.length * VALUE_BYTES));
  numbers.forEach((number, index) => view.setFloat32(index * VALUE_BYTES, number, true));
  return new Uint8Array(view.buffer);
}

/** @param {unknown} text */
function decodeBase64(text) {
  const bytes = typeof text === "string" && strictBase64(text.replace(/[\r\n]/g, ""));
  if (!bytes) throw new Error("the output's base64 is not padded standard base64");
  return bytes;
}

/**
 * @param {string} descr
 * @param {number[]} shape
 */
function header(descr, shape) {
  const sizes = shape.join(", ") + (shape.length === 1 ? "," : "");
  const dict = `{'descr': '${descr}', 'fortran_order': False, 'shape': (${sizes}), }`;
  // NumPy leaves room for the first size to grow to 21 digits, and always pads with at least a space.
  const spare = 21 - String(shape[0]).length;
  const length = Math.ceil((10 + dict.length + spare + 2) / 64) * 64 - 10;
  return concat([0x93], utf8("NUMPY"), [1, 0, length % 256, length >> 8], utf8(`${dict.padEnd(length - 1)}\n`));
}
