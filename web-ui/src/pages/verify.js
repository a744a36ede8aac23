// Checks the visitor's own file. Nothing that is dropped here leaves the browser.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { button, dropZone, field, select } from "../parts/controls.js";
import { card, hint, prose, stack } from "../parts/layout.js";
import { claimView, verdictView } from "../parts/receipt-view.js";
import { receiptsHeading } from "../parts/sections.js";
import { empty, notice, problem } from "../parts/states.js";
import { trustFiles, trustPublished } from "../verify/keys.js";
import { obstacle, verify } from "../verify/verify.js";

/** @import { Visit } from "../lib/dom.js" */

/** @param {Visit} visit */
export async function verifyPage({ signal }) {
  const reason = await obstacle();
  if (reason)
    return stack(receiptsHeading("#/verify"), notice("warning", "This browser cannot check receipts", reason));

  /** @type {Record<"receipt" | "output" | "keys", File[]>} */
  const files = { receipt: [], output: [], keys: [] };
  const [result, source] = [stack(), select({ server: "This server's keys", own: "My own keys" })];
  let latest = 0;

  const judge = async () => {
    if (files.receipt.length === 0) return waiting("Drop a receipt", "It is checked here, and is never uploaded.");
    const isOwn = source.value === "own";
    if (isOwn && files.keys.length === 0) return waiting("Add your keys", "The receipt is checked once they are here.");
    const trust = await (isOwn ? trustFiles(files.keys) : trustPublished(await get("keys", signal)));
    const [bytes, output] = await Promise.all([files.receipt[0], files.output[0]].map((file) => file?.arrayBuffer()));
    const verdict = await verify(new Uint8Array(bytes), trust, output && new Uint8Array(output));
    const keys = isOwn ? "your own keys" : "this server's keys";
    return [verdictView(verdict, keys, true), verdict.statement && claimView(verdict.statement)];
  };
  const update = async () => {
    const ticket = ++latest;
    keysZone.hidden = source.value !== "own";
    fill(result);
    const content = await judge().catch((error) => problem(error));
    if (ticket === latest) fill(result, content);
  };
  /** @type {(name: keyof typeof files, label: string, explanation: string) => HTMLElement} */
  const zone = (name, label, explanation) => {
    /** @param {File[]} dropped */
    const take = (dropped) => {
      // Keys come as several files, which may arrive one by one.
      const kept = name === "keys" ? files.keys.filter((old) => dropped.every((file) => file.name !== old.name)) : [];
      files[name] = name === "keys" ? [...kept, ...dropped] : dropped.slice(0, 1);
      element.lastElementChild?.replaceChildren(files[name].map((file) => file.name).join(", "));
      update();
    };
    const element = dropZone(label, explanation, take, name === "keys");
    return element;
  };
  const keysZone = zone("keys", "Key files", "receipt.pem and log.vkey, or a saved copy of /v1/keys");
  source.addEventListener("change", update);
  await update();

  const inputs = card(
    "Files",
    zone("receipt", "Receipt", "Drop a bundle or a job's response, or choose one"),
    zone("output", "Output, if you have it", "The result's .npy file, or the transcript"),
    field("Trust", source),
    keysZone,
    button("Clear the files", () => location.reload()),
    hint(
      prose("This page comes from the server. To audit a server that you distrust, use `joulemux verify` or cosign."),
    ),
  );
  return stack(receiptsHeading("#/verify"), h("div", { class: "workbench mirrored" }, inputs, result));
}

/** @type {(title: string, advice: string) => Node} */
const waiting = (title, advice) => h("div", { class: "card" }, empty(title, advice));
