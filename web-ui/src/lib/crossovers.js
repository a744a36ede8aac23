// Where one fabric takes over from another, on curves that are straight between their points in log-log space.

/**
 * @typedef {object} Curve
 * @property {string} fabric
 * @property {[number, number][]} points Positive sizes and costs, the smallest size first.
 */

/** @typedef {{ size: number, cost: number, from: string, to: string }} Crossover */

/**
 * The points at which the lowest curve passes to another fabric. No curve is extended beyond its ends.
 * @param {Curve[]} curves
 */
export function crossovers(curves) {
  /** @type {Crossover[]} */
  const found = [];
  for (const one of curves) {
    for (const other of curves.filter(({ fabric }) => fabric !== one.fabric)) {
      for (const size of overtakings(one, other)) {
        const cost = costAt(one, size);
        const isBeaten = curves.some((third) => costAt(third, size) < cost * (1 - 1e-9));
        if (!isBeaten) found.push({ size, cost, from: one.fabric, to: other.fabric });
      }
    }
  }
  return found.sort((one, other) => one.size - other.size);
}

/**
 * The fabrics that are the lowest at some size that was timed.
 * @param {Curve[]} curves
 */
export function leaders(curves) {
  const lowest = curves.filter(({ points }) =>
    points.some(([size, cost]) => !curves.some((other) => costAt(other, size) < cost * (1 - 1e-9))),
  );
  return [...new Set(lowest.map(({ fabric }) => fabric))];
}

/**
 * The sizes at which `other` goes below `one`.
 * @param {Curve} one
 * @param {Curve} other
 */
function overtakings(one, other) {
  const sizes = [...new Set([...one.points, ...other.points].map(([size]) => size))].sort((a, b) => a - b);
  const gaps = sizes.map((size) => Math.log(costAt(other, size) / costAt(one, size)));
  return sizes.flatMap((size, index) => {
    const [before, after] = [gaps[index], gaps[index + 1]];
    return before >= 0 && after < 0 ? [size * (sizes[index + 1] / size) ** (before / (before - after))] : [];
  });
}

/**
 * NaN outside the curve, which loses every comparison.
 * @param {Curve} curve
 * @param {number} size
 */
function costAt({ points }, size) {
  const next = points.findIndex(([known]) => known >= size);
  if (next >= 0 && points[next][0] === size) return points[next][1];
  if (next <= 0) return NaN;
  const [[fromSize, fromCost], [toSize, toCost]] = [points[next - 1], points[next]];
  return fromCost * (toCost / fromCost) ** (Math.log(size / fromSize) / Math.log(toSize / fromSize));
}
