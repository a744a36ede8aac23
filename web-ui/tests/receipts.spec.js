import { createHash } from "node:crypto";
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { trustFiles, trustPublished } from "../src/verify/keys.js";
import { verify } from "../src/verify/verify.js";
import { MARKUP, drop, expect, file, press, rewrite, saved, test } from "./support.js";

const entry = (bundle) => bundle.verificationMaterial.tlogEntries[0];
const proof = (bundle) => entry(bundle).inclusionProof;
const inBase64 = (text, edit) =>
  Buffer.from(edit(Buffer.from(text, "base64").toString("latin1")), "latin1").toString("base64");
const lowerTheJoules = ({ dsseEnvelope }) => {
  dsseEnvelope.payload = inBase64(dsseEnvelope.payload, (text) =>
    text.replace(/"above_idle_uj":\d+/, '"above_idle_uj":0'),
  );
};

function edited(bundle, edit) {
  const copy = structuredClone(bundle);
  edit(copy);
  return JSON.stringify(copy);
}

/** The name of the step that fails, if one does. */
async function failure(text, trust) {
  return (await verify(new TextEncoder().encode(text), trust)).steps.find(({ state }) => state === "failed")?.name;
}

/** A receipt that is not the log's first, so that its proof has hashes. */
async function receipt(service, options) {
  await service.job();
  return (await service.job(options)).receipt;
}

test("the list pages and filters, and a receipt is verified, shown and saved", async ({ page, service }) => {
  const { id } = await service.job({ fabric: "reference", nonce: "the oldest" });
  await Promise.all(Array.from({ length: 30 }, () => service.job()));
  await page.goto("/#/receipts");
  const links = page.getByRole("table").getByRole("link");
  await expect(links).toHaveCount(25);
  const newest = await links.allTextContents();
  await press(page, "Older");
  await expect(page.getByText("Page 2")).toBeVisible();
  await page.reload();
  await expect(page.locator(`a[href$="${id}"]`)).toBeVisible();
  expect(newest).not.toContain(await links.first().textContent());
  await press(page, "Newer");
  await expect(links).toHaveText(newest);

  await page.getByLabel("Caller").fill("nobody");
  await page.keyboard.press("Enter");
  await page.getByRole("link", { name: "Clear the filters" }).click();
  await expect(links).toHaveCount(25);
  await page.getByLabel("Fabric").selectOption("reference");
  await expect(links.first()).toHaveAttribute("href", `#/receipts/${id}`);
  await links.first().click();
  await expect(page.getByText("Verified in this browser, with this server's keys")).toBeVisible();
  await expect(page.getByText("the oldest", { exact: true })).toBeVisible();
  writeFileSync(join(service.folder, "saved.json"), await saved(page, "Download"));
  service.command("keys", "export", "trust");
  service.command("verify", "saved.json", "--trust", "trust");

  await page.goto("/#/receipts/no-such-job");
  await expect(page.getByRole("alert")).toContainText("no receipt has the id");
});

test("a receipt that the server tampered with shows none of its claims", async ({ page, service }) => {
  const { id } = await service.job();
  await rewrite(page, `**/v1/receipts/${id}`, lowerTheJoules);
  await page.goto(`/#/receipts/${id}`);
  await expect(page.getByRole("alert")).toContainText("The signature check failed");
  await expect(page.getByText("Energy above idle")).toHaveCount(0);
});

test("a dropped file that was tampered with names the step that fails", async ({ page, service }) => {
  const [other, bundle] = [await receipt(service), await receipt(service)];
  const edits = [
    ["format", (copy) => (copy[MARKUP] = 1)],
    ["key", (copy) => (entry(copy).logId.keyId = proof(copy).rootHash)],
    ["signature", lowerTheJoules],
    ["leaf", (copy) => (copy.dsseEnvelope = other.dsseEnvelope)],
    ["checkpoint", (copy) => (proof(copy).checkpoint.envelope = proof(copy).checkpoint.envelope.replace("\n", "\n1"))],
    ["inclusion proof", (copy) => (proof(copy).hashes[0] = proof(copy).rootHash)],
  ];
  await page.goto("/#/verify");
  page.on("request", (request) => expect(request.method()).toBe("GET"));
  for (const [step, edit] of edits) {
    await drop(page, "Receipt", file("receipt.json", edited(bundle, edit)));
    await expect(page.getByRole("alert")).toContainText(`The ${step} check failed`);
    await expect(page.locator("main img, main b")).toHaveCount(0);
  }
  await drop(page, "Receipt", file("receipt.json", JSON.stringify(bundle)));
  await expect(page.locator(".steps .passed")).toHaveCount(8);
});

test("a response and its output are checked against the visitor's own keys", async ({ page, service }) => {
  const job = await service.job({ output: "ref" });
  const output = await (await fetch(`${service.url}/v1/tensors/${job.output.digest}`)).arrayBuffer();
  service.command("keys", "export", "own");
  const key = (name) => file(name, readFileSync(join(service.folder, "own", name)));
  await page.goto("/#/verify");
  await page.route("**/v1/keys", (route) => route.abort());
  await page.getByLabel("Trust").selectOption("My own keys");
  await drop(page, "Receipt", file("job.json", JSON.stringify(job)));
  await drop(page, "Key files", key("receipt.pem"));
  await expect(page.getByRole("alert")).toContainText("give one log.vkey");
  await drop(page, "Key files", key("log.vkey"));
  await expect(page.getByText("Verified in this browser, with your own keys")).toBeVisible();
  const unchecked = page.locator(".steps .unchecked strong");
  await expect(unchecked).toHaveText(["Key range", "Output", "Figures"]);
  await drop(page, "Output, if you have it", file("C.npy", "another file"));
  await expect(page.getByRole("alert")).toContainText("The output check failed");
  await drop(page, "Output, if you have it", file("C.npy", output));
  await expect(unchecked).toHaveText(["Key range", "Figures"]);
  const [origin] = readdirSync(join(service.folder, "own", "keys"));
  await drop(page, "Key files", key(join("keys", origin, "ranges.json")));
  await expect(unchecked).toHaveText(["Figures"]);
  await expect(page.locator(".steps .passed")).toHaveCount(10);
  await drop(
    page,
    "Key files",
    file("log.vkey", "sum.golang.org+033de0ae+Ac4zctda0e5eza+HJyk9SxEdh+s3Ux18htTTAD8OuAn8"),
  );
  await expect(page.getByRole("alert")).toContainText("The key check failed");
});

test("no field of a bundle can be changed, removed or repeated", async ({ service }) => {
  const [bundle, trust] = [await receipt(service), await trustPublished(await service.json("/v1/keys"))];
  const paths = (value) =>
    typeof value === "string"
      ? [[]]
      : Object.entries(value).flatMap(([key, child]) => paths(child).map((path) => [key, ...path]));
  expect(paths(bundle).length).toBeGreaterThan(15);
  for (const path of paths(bundle)) {
    const [parent, key] = [(copy) => path.slice(0, -1).reduce((value, key) => value[key], copy), path.at(-1)];
    const text = parent(bundle)[key];
    const changedAt = (index) => text.slice(0, index) + (text[index] === "1" ? "2" : "1") + text.slice(index + 1);
    for (const value of [undefined, 1, [text], `${text} `, ...[0, text.length >> 1, text.length - 1].map(changedAt)]) {
      expect(
        await failure(
          edited(bundle, (copy) => (parent(copy)[key] = value)),
          trust,
        ),
        `${path}: ${value}`,
      ).toBeDefined();
    }
  }
  expect(await failure(JSON.stringify(bundle).replace("{", '{"mediaType": "",'), trust)).toBe("Format");
  const witnessed = edited(bundle, (copy) => (proof(copy).checkpoint.envelope += "— witness.example AAAAAAAA\n"));
  expect(await failure(witnessed, trust)).toBeUndefined();
});

test("every entry of a growing log verifies, and only at its own index", async ({ service }) => {
  // Jobs that end together share a checkpoint, so their entries are not all at the tree's edge.
  const jobs = await Promise.all(Array.from({ length: 40 }, () => service.job()));
  const trust = await trustPublished(await service.json("/v1/keys"));
  for (const { receipt } of jobs) {
    expect(await failure(JSON.stringify(receipt), trust)).toBeUndefined();
    const index = String(BigInt(entry(receipt).logIndex) ^ 1n);
    const moved = edited(receipt, (copy) => (entry(copy).logIndex = proof(copy).logIndex = index));
    expect(await failure(moved, trust)).toBe("Inclusion proof");
  }
});

test("a key counts only for its own range of entries", async ({ page, service }) => {
  const before = JSON.stringify(await receipt(service));
  const keys = await service.json("/v1/keys/rotate", {});
  const after = JSON.stringify(await receipt(service));
  const trust = () => trustFiles([new File([JSON.stringify(keys)], "keys.json")]);
  expect([await failure(before, await trust()), await failure(after, await trust())]).toEqual([undefined, undefined]);
  [keys.past_receipt_keys.at(-1).last_index, keys.receipt_key.first_index] = [0, 1e9];
  expect([await failure(before, await trust()), await failure(after, await trust())]).toEqual([
    "Key range",
    "Key range",
  ]);

  await page.goto("/#/receipts?kind=all");
  await page
    .getByRole("row", { name: /rotation/ })
    .first()
    .getByRole("link")
    .click();
  await expect(page.getByText("A log entry that is not a job's")).toBeVisible();
});

test("a log key of small order is refused", async ({ service }) => {
  const keys = await service.json("/v1/keys");
  const orderEight = "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05";
  for (const point of ["01".padEnd(64, "0"), "".padEnd(64, "0"), orderEight]) {
    const key = Buffer.from(`01${point}`, "hex");
    const id = createHash("sha256").update("log.invalid\n").update(key).digest("hex").slice(0, 8);
    await expect(trustPublished({ ...keys, log_key: `log.invalid+${id}+${key.toString("base64")}` })).rejects.toThrow(
      "small order",
    );
  }
});
