// One receipt of this service, checked in the browser before it is shown.

import { get, request } from "../lib/api.js";
import { download, h } from "../lib/dom.js";
import { button } from "../parts/controls.js";
import { heading, stack } from "../parts/layout.js";
import { claimView, verdictView } from "../parts/receipt-view.js";
import { notice } from "../parts/states.js";
import { parseBundle, parseStatement } from "../verify/bundle.js";
import { trustPublished } from "../verify/keys.js";
import { obstacle, verify } from "../verify/verify.js";

/** @import { Visit } from "../lib/dom.js" */

/** @param {Visit} visit */
export async function receiptPage({ id, signal }) {
  const bytes = new Uint8Array(
    await (await request(`v1/receipts/${encodeURIComponent(id)}`, { signal })).arrayBuffer(),
  );
  const save = button("Download", () => download(`${id}.sigstore.json`, bytes), "primary");
  const top = heading("Receipt", h("code", {}, id), h("a", { href: "#/receipts" }, "All receipts"), save);
  const reason = await obstacle();
  if (reason) {
    const statement = parseStatement(parseBundle(bytes).payload);
    return stack(top, notice("warning", "This receipt has not been checked", reason), claimView(statement));
  }
  const verdict = await verify(bytes, await trustPublished(await get("keys", signal)));
  const { statement } = verdict;
  if (statement && statement.predicate.id !== id) throw new Error("The service sent the receipt of another job.");
  return stack(top, verdictView(verdict, "this server's keys", false), statement && claimView(statement));
}
