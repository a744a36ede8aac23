// Charts: uPlot, in the page's colours, at the width of its container.

import uPlot from "../../vendor/uplot/uPlot.esm.js";
import { h } from "../lib/dom.js";

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {string} color Any CSS colour.
 * @property {(number | null)[]} values One for each x.
 * @property {boolean} [isEstimate] Draws it dashed.
 * @property {(number | null)[]} [errors] The half-width of each error bar.
 */

/**
 * @typedef {object} Plot
 * @property {number[]} xs
 * @property {Line[]} lines
 * @property {[number, number]} [range] Of x.
 * @property {[number, number][]} [marks] Points to draw a ring around.
 */

/**
 * @typedef {object} Frame
 * @property {string} label What a screen reader says of it.
 * @property {number} height
 * @property {(value: number) => string} formatY
 * @property {(value: number) => string} [formatX] Makes both axes logarithmic. Without it, x is the time in seconds.
 */

const FONT = "11px Inter, system-ui, sans-serif";

export class Chart {
  element = h("div", { class: "chart" });
  #frame;
  /** @type {Plot} */
  #plot = { xs: [], lines: [] };
  /** @type {uPlot | undefined} */
  #chart;
  #drawnLines = "";

  /**
   * @param {Frame} frame
   * @param {AbortSignal} signal Ends the chart.
   */
  constructor(frame, signal) {
    this.#frame = frame;
    const observer = new ResizeObserver(() => this.#draw());
    observer.observe(this.element);
    addEventListener("themechange", () => this.#chart?.redraw(), { signal });
    signal.addEventListener("abort", () => {
      observer.disconnect();
      this.#chart?.destroy();
    });
  }

  /** @param {Plot} plot */
  show(plot) {
    this.#plot = plot;
    this.#draw();
  }

  #draw() {
    const [{ xs, lines }, width] = [this.#plot, this.element.clientWidth];
    if (width === 0 || lines.length === 0) return;
    /** @type {uPlot.AlignedData} */
    const data = [xs, ...lines.map((line) => line.values)];
    const names = JSON.stringify(lines.map(({ label, isEstimate }) => [label, isEstimate]));
    if (this.#chart && names === this.#drawnLines) {
      if (this.#chart.width !== width) this.#chart.setSize({ width, height: this.#frame.height });
      this.#chart.setData(data);
      return;
    }
    this.#chart?.destroy();
    this.#drawnLines = names;
    this.#chart = new uPlot(this.#options(width), data, this.element);
    Object.assign(this.#chart.ctx.canvas, { role: "img", ariaLabel: this.#frame.label });
  }

  /**
   * @param {number} width
   * @returns {uPlot.Options}
   */
  #options(width) {
    const [{ height, formatX, formatY }, { lines }] = [this.#frame, this.#plot];
    const grid = { stroke: () => resolve("var(--line)"), width: 1 };
    /** @type {uPlot.Axis} */
    const axis = { stroke: () => resolve("var(--muted)"), font: FONT, grid, ticks: { show: false }, gap: 8 };
    if (formatX) Object.assign(axis, { splits: decades, filter: everyTick });
    /** @type {(format: (value: number) => string) => uPlot.Axis.Values} */
    const labels = (format) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : format(tick)));
    /** @type {(format: (value: number) => string) => uPlot.Series.Value} */
    const reading = (format) => (_, value) => (value == null ? "" : format(value));
    const xAxis = formatX ? { values: labels(formatX) } : { values: labels(clock), space: 80 };
    const series = lines.map(({ label, color, isEstimate }) => ({
      label,
      stroke: () => resolve(color),
      fill: formatX || isEstimate ? undefined : () => resolve(`color-mix(in srgb, ${color} 10%, transparent)`),
      width: 1.75,
      dash: isEstimate ? [5 * uPlot.pxRatio, 4 * uPlot.pxRatio] : undefined,
      spanGaps: Boolean(formatX),
      points: { show: Boolean(formatX), size: 6, fill: () => resolve(isEstimate ? "var(--card)" : color) },
      value: reading(formatY),
    }));
    return {
      width,
      height,
      padding: [8, 20, 0, 0],
      cursor: { y: false, drag: { x: false, y: false } },
      scales: this.#scales(),
      axes: [
        { ...axis, ...xAxis, size: 26 },
        { ...axis, values: labels(formatY), size: 58, space: 28 },
      ],
      series: [{ label: formatX ? "Size" : "Time", value: reading(formatX ?? clock) }, ...series],
      legend: {
        markers: {
          stroke: (_, index) => lines[index - 1].color,
          fill: () => "none",
          dash: (_, index) => (lines[index - 1].isEstimate ? "dashed" : "solid"),
        },
      },
      hooks: { draw: [(chart) => annotate(chart, this.#plot)] },
    };
  }

  /** @returns {uPlot.Scales} */
  #scales() {
    if (!this.#frame.formatX) {
      return {
        x: { time: true, range: (_, least, most) => this.#plot.range ?? [least, most] },
        y: { range: (_, __, most) => [0, most > 0 ? 1.1 * most : 1] },
      };
    }
    return {
      x: { time: false, distr: 3, range: (_, least, most) => [least / 2, most * 2] },
      y: { distr: 3, range: (_, least, most) => [(least ?? 1) / 4, (most ?? 1) * 4] },
    };
  }
}

/** @type {uPlot.Axis.Filter} */
const everyTick = (_, ticks) => ticks;

/** @type {(chart: uPlot, axis: number, least: number, most: number) => number[]} */
const decades = (_, __, least, most) => {
  const first = Math.ceil(Math.log10(least));
  return Array.from({ length: Math.floor(Math.log10(most)) - first + 1 }, (_, index) => 10 ** (first + index));
};

/** @param {number} timeS */
const clock = (timeS) => new Date(1000 * timeS).toTimeString().slice(0, 8);

/**
 * A canvas knows neither CSS variables nor the theme.
 * @param {string} color
 */
function resolve(color) {
  const probe = document.body.appendChild(h("span", { hidden: true, style: { color } }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

/**
 * Draws the error bars and the marks.
 * @param {uPlot} chart
 * @param {Plot} plot
 */
function annotate(chart, { xs, lines, marks = [] }) {
  const [{ ctx: pen, bbox }, pixel] = [chart, uPlot.pxRatio];
  const place = (/** @type {"x" | "y"} */ scale, /** @type {number} */ value) =>
    chart.valToPos(Math.max(value, chart.scales[scale].min ?? value), scale, true);
  pen.save();
  pen.beginPath();
  pen.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  pen.clip();
  pen.setLineDash([]);
  pen.lineWidth = pixel;
  lines.forEach(({ color, values, errors }, line) => {
    if (!errors || !chart.series[line + 1]?.show) return;
    pen.strokeStyle = resolve(color);
    values.forEach((value, index) => {
      const error = errors[index];
      if (value === null || !error) return;
      const x = place("x", xs[index]);
      for (const end of [value + error, value - error]) {
        // A half that reaches zero runs off a logarithmic scale. It is faint, and has no cap.
        const [y, cap] = [place("y", end), end > 0 ? 3 * pixel : 0];
        pen.globalAlpha = end > 0 ? 0.7 : 0.14;
        pen.stroke(new Path2D(`M${x} ${place("y", value)}V${y}m${-cap} 0h${2 * cap}`));
      }
    });
  });
  Object.assign(pen, { globalAlpha: 1, lineWidth: 2 * pixel, strokeStyle: resolve("var(--text)") });
  for (const [x, y] of marks) {
    pen.beginPath();
    pen.arc(place("x", x), place("y", y), 7 * pixel, 0, 2 * Math.PI);
    pen.stroke();
  }
  pen.restore();
}
