// The served models, which an operator loads and unloads.

import { get, post, request } from "../lib/api.js";
import { fill, h, poll, refresh } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { button, field, form } from "../parts/controls.js";
import { card, heading, hint, prose, stack, table } from "../parts/layout.js";
import { empty, loading, notice, problem } from "../parts/states.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { Answers } from "../lib/types.js" */

const POLL_MS = 2000;
const NAMES =
  "A Hugging Face id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, `OWNER/NAME:Q4_K_M` for a GGUF file, or a path " +
  "on the service's machine. `ALIAS=NAME` serves it as `ALIAS`.";

/** @param {Visit} visit */
export async function modelsPage({ signal }) {
  const [trouble, outcome, list] = [stack(), stack(), stack()];
  const name = h("input", { type: "text", required: true, autocomplete: "off", spellcheck: "false" });

  const update = async () => {
    const [models, { fabrics }] = await Promise.all([get("models", signal), get("fabrics", signal)]);
    refresh(list, modelTable(models.data, fabrics, unload));
    fill(trouble);
  };
  const retry = () => update().catch((error) => refresh(trouble, problem(error)));

  /**
   * @param {string} doing
   * @param {() => Promise<string>} change Gives what to say once it is done.
   */
  const attempt = async (doing, change) => {
    fill(outcome, loading(doing));
    try {
      fill(outcome, notice("good", await change()));
    } catch (error) {
      const again = () => attempt(doing, change);
      fill(outcome, problem(error, again));
    }
    await retry();
  };
  /** @param {string} model */
  const load = (model) =>
    attempt(`Loading ${model}`, async () => {
      const { id } = await (await post("v1/models", { model })).json();
      return `${id} is ready`;
    });
  /** @param {string} id */
  const unload = (id) =>
    attempt(`Unloading ${id}`, async () => {
      await request(`v1/models/${encodeURIComponent(id)}`, { method: "DELETE" });
      return `${id} is unloaded`;
    });

  await update();
  poll(retry, POLL_MS, signal);
  const controls = [field("Name", name), h("button", { class: "primary" }, "Load")];
  const loader = form("row bottom", () => load(name.value.trim()), controls);
  return stack(
    heading("Models", "An operator can load and unload models. Jobs that have begun are not disturbed."),
    trouble,
    outcome,
    card("Served", list),
    card("Load a model", loader, hint(prose(NAMES))),
  );
}

/**
 * @param {Answers["models"]["data"]} models
 * @param {Answers["fabrics"]["fabrics"]} fabrics
 * @param {(id: string) => unknown} unload
 */
function modelTable(models, fabrics, unload) {
  if (models.length === 0) return empty("This service has no model", "Load one below.");
  const rows = models.map(({ id, max_model_len }) => {
    const holders = fabrics.filter((fabric) => fabric.models.includes(id)).map((fabric) => fabric.id);
    const action = button("Unload", () => unload(id));
    // The label also keeps a refresh from reusing another row's button.
    action.ariaLabel = `Unload ${id}`;
    if (max_model_len === null) return [id, "–", "Loading", action];
    return [id, whole(max_model_len), holders.join(", ") || "None until its next job", action];
  });
  return table("Served models", ["Model", ">Context", "On fabrics", "Action"], rows);
}
