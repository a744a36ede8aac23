// Numbers as people read them.

const PREFIXES = ["n", "µ", "m", "", "k", "M", "G", "T", "P"];
const NO_BREAK = "\u00a0";

/**
 * Three digits and an SI prefix.
 * @param {number} value
 * @param {string} unit
 */
export function si(value, unit) {
  const rounded = Number(value.toPrecision(3));
  const thousands = rounded === 0 ? 0 : Math.floor(Math.log10(Math.abs(rounded)) / 3);
  const step = Math.min(Math.max(thousands, -3), 5);
  return `${Number((rounded / 1000 ** step).toPrecision(3))}${NO_BREAK}${PREFIXES[step + 3]}${unit}`.trim();
}

/** @param {number} energyUj */
export const joules = (energyUj) => si(energyUj / 1e6, "J");

/** @param {number} powerMw */
export const watts = (powerMw) => si(powerMw / 1e3, "W");

/** @param {number} timeUs */
export const seconds = (timeUs) => si(timeUs / 1e6, "s");

/** @param {number} value */
export const whole = (value) => value.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} one
 */
export const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

/** @param {number} share */
export const percent = (share) => `${Number((100 * share).toPrecision(Math.abs(share) < 0.1 ? 2 : 3))}%`;

/** @param {string} timestamp */
export const localTime = (timestamp) =>
  new Date(timestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {{ dtype: string, shape: number[] }} tensor */
export const tensorType = ({ dtype, shape }) => `${dtype} [${shape.join(" × ")}]`;

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
