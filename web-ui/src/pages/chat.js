// The playground's chat, in which each token has the colour of the fabric that made it.

import { get, streamChat } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { button, field, form, number, offer, toggle } from "../parts/controls.js";
import { card, hint, prose, stack } from "../parts/layout.js";
import { admittedIds, energyFigure, fabricColor, methodBadge, pinOptions } from "../parts/marks.js";
import { receiptLink, stepCounts } from "../parts/marks.js";
import { playgroundHeading } from "../parts/sections.js";
import { empty, notice, problem } from "../parts/states.js";

/** @import { Visit } from "../lib/dom.js" */
/** @import { Usage } from "../lib/types.js" */

/**
 * It outlives a visit, so that a look at a receipt loses nothing.
 * @type {Chat | undefined}
 */
let chat;

/** @param {Visit} visit */
export async function chatPage({ signal }) {
  const [models, { fabrics }] = await Promise.all([get("models", signal), get("fabrics", signal)]);
  const heading = playgroundHeading("#/playground");
  if (models.data.length === 0) {
    const advice = [h("a", { href: "#/models" }, "Load one"), ", or "];
    const link = h("a", { href: "#/playground/tensors" }, "run a GEMM");
    return stack(heading, h("div", { class: "card" }, empty("This service has no model", advice, link, ".")));
  }
  chat ??= new Chat();
  chat.offer(
    models.data.map(({ id }) => id),
    admittedIds(fabrics),
  );
  return stack(heading, chat.element);
}

class Chat {
  /** @type {{ role: string, content: string }[]} */
  #messages = [];
  /** @type {string[]} */
  #fabrics = [];
  /** @type {AbortController | undefined} */
  #running;
  #model = h("select");
  #fabric = h("select");
  #maxTokens = number(96, 1, 1 << 20);
  #temperature = number(0.7, 0, 2, "any");
  #hop = toggle(
    "Hop between fabrics",
    "Changes fabric at every token, then runs again on one and compares the digests.",
  );
  #prompt = h("textarea", { rows: 2, required: true, placeholder: "Why is the sky blue?", "aria-label": "Message" });
  #send = h("button", { class: "primary" }, "Send");
  #stop = button("Stop", () => this.#running?.abort());
  #log = h("div", { class: "conversation", role: "log", "aria-label": "Conversation", tabindex: 0 });

  constructor() {
    const composer = h("div", { class: "composer" }, this.#prompt, this.#send, this.#stop);
    const settings = card(
      "Settings",
      field("Model", this.#model),
      field("Fabric", this.#fabric),
      h("div", { class: "fields" }, field("Most tokens", this.#maxTokens), field("Temperature", this.#temperature)),
      this.#hop.element,
      button("New conversation", () => this.#clear()),
    );
    this.element = form("workbench", () => this.#ask(), h("div", { class: "card" }, this.#log, composer), settings);
    this.#prompt.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.element.requestSubmit();
    });
    this.#stop.hidden = true;
    this.#clear();
  }

  /**
   * @param {string[]} models
   * @param {string[]} fabrics
   */
  offer(models, fabrics) {
    // KV rows stay on one node, so a generation hops only between the fabrics of this one.
    this.#fabrics = fabrics.filter((id) => !id.includes("/"));
    offer(this.#model, models);
    offer(this.#fabric, pinOptions(fabrics));
  }

  #clear() {
    this.#running?.abort();
    this.#messages = [];
    const advice = "Each token takes the colour of the fabric that made it, and each answer has a signed receipt.";
    fill(this.#log, empty("Ask the model something", advice));
  }

  async #ask() {
    if (this.#running) return;
    const { signal } = (this.#running = new AbortController());
    const question = { role: "user", content: this.#prompt.value };
    const turn = stack(h("p", { class: "question" }, question.content));
    this.#log.querySelector(".empty")?.remove();
    this.#log.append(turn);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#prompt.value = "";
    this.#setBusy(true);
    try {
      const body = {
        model: this.#model.value,
        messages: [...this.#messages, question],
        max_tokens: this.#maxTokens.valueAsNumber,
        temperature: this.#temperature.valueAsNumber,
      };
      const fabric = this.#fabric.value || undefined;
      const { text } = await (this.#hop.input.checked
        ? this.#hopAndCompare(body, turn, signal)
        : this.#generate({ ...body, fabric }, turn, signal));
      this.#messages.push(question, { role: "assistant", content: text });
    } catch (error) {
      const retry = () => {
        turn.remove();
        this.#prompt.value = question.content;
        this.element.requestSubmit();
      };
      this.#follow(() => turn.append(signal.aborted ? hint("Stopped.") : problem(error, retry)));
    } finally {
      this.#running = undefined;
      this.#setBusy(false);
    }
  }

  /** @param {boolean} isBusy */
  #setBusy(isBusy) {
    const hadFocus = document.activeElement === this.#send || document.activeElement === this.#stop;
    [this.#send.hidden, this.#stop.hidden, this.#log.ariaBusy] = [isBusy, !isBusy, String(isBusy)];
    if (hadFocus) this.#prompt.focus();
  }

  /**
   * @param {object} body
   * @param {Element} turn
   * @param {AbortSignal} signal
   */
  async #hopAndCompare(body, turn, signal) {
    const quick = this.#fabrics.filter((id) => id !== "reference");
    // The slow reference joins in only when there is nothing else to hop to.
    const schedule = quick.length > 1 ? quick : this.#fabrics;
    if (schedule.length < 2) throw new Error("Hopping needs two admitted fabrics. The overview says what is missing.");
    // Neither run may reuse the other's work.
    const afresh = { ...body, prefix_cache: false };
    const hopped = await this.#generate({ ...afresh, fabric_schedule: schedule }, turn, signal);
    const fabric = this.#fabric.value || schedule[0];
    turn.append(hint(`Again with the same seed, on ${fabric} alone:`));
    const stayed = await this.#generate({ ...afresh, fabric, seed: hopped.usage.seed }, turn, signal);
    const digests = [...new Set([hopped, stayed].map(({ usage }) => usage.digest))];
    const listed = digests.map((digest) => h("p", {}, h("code", {}, digest)));
    const verdict =
      digests.length === 1
        ? notice("good", "Same digest: every token and logit is identical", listed)
        : notice("bad", "The digests differ, so a fabric computed other bits", listed);
    this.#follow(() => turn.append(verdict));
    return hopped;
  }

  /**
   * @param {object} body
   * @param {Element} turn
   * @param {AbortSignal} signal
   */
  async #generate(body, turn, signal) {
    const answer = h("p", { class: "answer streaming" });
    this.#follow(() => turn.append(answer));
    let [text, isCutOff] = ["", false];
    /** @type {Usage | undefined} */
    let usage;
    try {
      for await (const { choices, fabric, usage: total } of streamChat(body, signal)) {
        const piece = choices[0]?.delta.content;
        usage = total ?? usage;
        isCutOff ||= choices[0]?.finish_reason === "length";
        if (!piece || !fabric) continue;
        text += piece;
        const token = h("span", { class: "token", title: fabric, style: { "--color": fabricColor(fabric) } }, piece);
        this.#follow(() => answer.append(token));
      }
    } finally {
      answer.classList.remove("streaming");
    }
    if (!usage) throw new Error("The answer came without its usage.");
    const footer = account(usage, isCutOff);
    this.#follow(() => turn.append(footer));
    return { text, usage };
  }

  /**
   * Keeps the end in view, unless the visitor has scrolled away from it.
   * @param {() => void} change
   */
  #follow(change) {
    const wasAtEnd = this.#log.scrollHeight - this.#log.scrollTop - this.#log.clientHeight < 80;
    change();
    if (wasAtEnd) this.#log.scrollTop = this.#log.scrollHeight;
  }
}

/**
 * @param {Usage} usage
 * @param {boolean} isCutOff
 */
function account({ energy, completion_tokens, prompt_tokens, steps, receipt_id, warnings }, isCutOff) {
  const { above_idle_uj, uncertainty_uj, method } = energy;
  const title = `The whole job, with its prompt of ${counted(prompt_tokens, "token")}, over the tokens that it made`;
  const figures = h(
    "div",
    { class: "row account" },
    stepCounts(steps),
    h("span", { title }, energyFigure(above_idle_uj / Math.max(1, completion_tokens), method), " per token"),
    h("span", {}, energyFigure(above_idle_uj, method, uncertainty_uj), " in all"),
    methodBadge(method),
    receiptLink(receipt_id),
  );
  const notes = [...(isCutOff ? [`It reached the limit of ${counted(completion_tokens, "token")}.`] : []), ...warnings];
  return h("div", {}, figures, ...notes.map((note) => hint(prose(note))));
}
