// The playground's GEMM and softmax, on random operands or on the visitor's files.

import { get, post, request } from "../lib/api.js";
import { toBase64 } from "../lib/bytes.js";
import { download, fill, h } from "../lib/dom.js";
import { tensorType, whole } from "../lib/format.js";
import { button, dropZone, field, form, number, offer, select, toggle } from "../parts/controls.js";
import { jobFigures } from "../parts/job.js";
import { card, facts, hint, prose, stack } from "../parts/layout.js";
import { OPERATIONS, admittedIds, pinOptions, receiptLink } from "../parts/marks.js";
import { playgroundHeading } from "../parts/sections.js";
import { empty, loading, notice, problem } from "../parts/states.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { TensorJob } from "../lib/types.js" */

/** A random operand travels as base64, which the page has to hold. */
const MOST_RANDOM_VALUES = 1 << 24;

/**
 * It outlives a visit, so that a look at a receipt loses nothing.
 * @type {Workbench | undefined}
 */
let workbench;

/** @param {Visit} visit */
export async function tensorsPage({ signal }) {
  const { fabrics } = await get("fabrics", signal);
  workbench ??= new Workbench();
  offer(workbench.fabric, pinOptions(admittedIds(fabrics)));
  return stack(playgroundHeading("#/playground/tensors"), workbench.element);
}

class Workbench {
  fabric = h("select");
  #operation = select({ gemm: OPERATIONS.gemm, softmax: OPERATIONS.softmax });
  #source = select({ random: "Random", files: ".npy files" });
  #dtype = select(["int8", "float32"]);
  #sizes = {
    M: number(256, 1, 1 << 20),
    K: number(256, 1, 1 << 20),
    N: number(256, 1, 1 << 20),
    Rows: number(64, 1, 1 << 20),
    Columns: number(4096, 1, 1 << 20),
  };
  /** @type {Map<string, File>} */
  #files = new Map();
  #objective = select({ energy: "Energy", latency: "Latency", edp: "Energy × latency" });
  #nonce = h("input", { placeholder: "Any text, signed into the receipt" });
  #crossCheck = toggle("Cross-check", "Computes it on a second fabric too, and compares the bits.");
  #operands = stack();
  #result = stack(h("div", { class: "card" }, empty("Nothing has run yet", "Choose the operands, and run the job.")));
  #isRunning = false;

  constructor() {
    const settings = card(
      "Job",
      h("div", { class: "fields" }, field("Operation", this.#operation), field("Operands", this.#source)),
      this.#operands,
      field("Fabric", this.fabric),
      field("Minimise", this.#objective),
      field("Nonce", this.#nonce),
      this.#crossCheck.element,
      h("button", { class: "primary" }, "Run"),
    );
    const controls = form("", () => this.#run(), settings);
    this.element = h("div", { class: "workbench mirrored" }, controls, this.#result);
    for (const menu of [this.#operation, this.#source]) menu.addEventListener("change", () => this.#askForOperands());
    this.#askForOperands();
  }

  /** @returns {Record<string, ("M" | "K" | "N" | "Rows" | "Columns")[]>} The dimensions of each operand. */
  #shapes() {
    return this.#operation.value === "gemm" ? { a: ["M", "K"], b: ["K", "N"] } : { x: ["Rows", "Columns"] };
  }

  #askForOperands() {
    const shapes = this.#shapes();
    if (this.#source.value === "files") {
      fill(this.#operands, ...Object.keys(shapes).map((name) => this.#fileZone(name)));
      return;
    }
    const sizes = [...new Set(Object.values(shapes).flat())].map((name) => field(name, this.#sizes[name]));
    const dtype = this.#operation.value === "gemm" && field("Type", this.#dtype);
    fill(this.#operands, h("div", { class: "fields" }, sizes), dtype);
  }

  /** @param {string} name */
  #fileZone(name) {
    const zone = dropZone(
      `Operand ${name}`,
      this.#files.get(name)?.name ?? "Drop a .npy file, or choose one",
      ([file]) => {
        this.#files.set(name, file);
        zone.lastElementChild?.replaceChildren(file.name);
      },
    );
    return zone;
  }

  async #run() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    fill(this.#result, h("div", { class: "card" }, loading("Running")));
    try {
      /** @type {string[]} */
      const warnings = [];
      const response = await post("v1/jobs", {
        op: this.#operation.value,
        ...(await this.#makeOperands(warnings)),
        fabric: this.fabric.value || undefined,
        objective: this.#objective.value,
        nonce: this.#nonce.value || undefined,
        cross_check: this.#crossCheck.input.checked,
        output: "ref",
      });
      /** @type {TensorJob} */
      const job = await response.json();
      const notices = [...warnings, ...job.warnings].map((warning) => notice("warning", "Note", prose(warning)));
      fill(this.#result, notices, jobFigures(job), result(job));
    } catch (error) {
      const retry = () => this.#run();
      fill(this.#result, problem(error, retry));
    } finally {
      this.#isRunning = false;
      this.#result.scrollIntoView({ block: "nearest" });
    }
  }

  /** @param {string[]} warnings Gets what the service says of the files. */
  async #makeOperands(warnings) {
    /** @type {Record<string, object>} */
    const operands = {};
    for (const [name, dimensions] of Object.entries(this.#shapes())) {
      if (this.#source.value === "random") {
        const shape = dimensions.map((dimension) => this.#sizes[dimension].valueAsNumber);
        operands[name] = randomTensor(name === "x" ? "float32" : this.#dtype.value, shape);
        continue;
      }
      const file = this.#files.get(name);
      if (!file) throw new Error(`Choose a .npy file for the operand ${name}.`);
      const response = await post("v1/tensors", file).catch((error) => {
        throw Object.assign(error, { message: `${file.name}: ${error.message}` });
      });
      /** @type {{ ref: string, warnings: string[] }} */
      const stored = await response.json();
      warnings.push(...stored.warnings.map((warning) => `${file.name}: ${warning}`));
      operands[name] = { ref: stored.ref };
    }
    return operands;
  }
}

/**
 * @param {string} dtype
 * @param {number[]} shape
 */
function randomTensor(dtype, [rows, columns]) {
  const [length, shape] = [rows * columns, [rows, columns]];
  if (length > MOST_RANDOM_VALUES) {
    const limit = `This page makes at most ${whole(MOST_RANDOM_VALUES)} random values for an operand`;
    throw new Error(`${limit}, and ${shape.join(" × ")} is more. Use smaller sizes, or .npy files.`);
  }
  const values =
    dtype === "int8"
      ? new Int8Array(length).map(() => Math.floor(256 * Math.random()))
      : new Float32Array(length).map(() => 2 * Math.random() - 1);
  return { dtype, shape, base64: toBase64(new Uint8Array(values.buffer)) };
}

/** @param {TensorJob} job */
function result({ id, output, cross_check }) {
  const trouble = stack();
  const save = async () => {
    try {
      download("output.npy", await (await request(`v1/tensors/${output.digest}`)).blob());
      fill(trouble);
    } catch (error) {
      fill(trouble, problem(error, save));
    }
  };
  return card(
    "Result",
    facts({
      Output: tensorType(output),
      Digest: h("code", {}, output.digest),
      "Cross-check": cross_check && `${cross_check.fabric} ${cross_check.agreed ? "gave the same bits" : "disagreed"}`,
    }),
    hint("Every fabric gives this digest for these operands."),
    h("div", { class: "row" }, button("Download output.npy", save), receiptLink(id, "See the receipt")),
    trouble,
  );
}
