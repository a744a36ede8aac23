import { createHash } from "node:crypto";

import { MARKUP, drop, expect, file, press, region, saved, test } from "./support.js";

// The seed is random, and an early end token would leave nothing to look at.
test.beforeEach(({ page }) =>
  page
    .context()
    .route("**/v1/chat/completions", (route) =>
      route.continue({ postData: { ...route.request().postDataJSON(), ignore_eos: true } }),
    ),
);

async function ask(page, text, maxTokens = 12) {
  await page.getByLabel("Most tokens").fill(String(maxTokens));
  await page.getByLabel("Message").fill(text);
  await page.keyboard.press("Enter");
}

function npy(descr, shape, bytes) {
  const header = `{'descr': '${descr}', 'fortran_order': False, 'shape': (${shape}), }\n`;
  return Buffer.concat([
    Buffer.from("\x93NUMPY\x01\x00", "latin1"),
    Buffer.from([header.length, 0]),
    Buffer.from(header),
    Buffer.from(bytes),
  ]);
}

test("an answer streams in with its joules and receipt, and markup stays text", async ({ page }) => {
  await page.goto("/#/playground");
  await ask(page, MARKUP);
  await expect(page.getByRole("log")).toContainText(/≈\s[\d.]+\s.?J per token/);
  await expect(page.locator(".question")).toHaveText(MARKUP);
  await expect(page.locator("main img, main b")).toHaveCount(0);
  await expect(page.locator(".token").first()).toHaveAttribute("title", "cpu");

  await page.getByRole("log").getByRole("link", { name: "Receipt" }).click();
  await expect(page.getByText("Verified in this browser")).toBeVisible();
  await page.goBack();
  const request = page.waitForRequest("**/v1/chat/completions");
  await ask(page, "And then?");
  expect((await request).postDataJSON().messages.map(({ role }) => role)).toEqual(["user", "assistant", "user"]);
});

test("a generation that hops fabrics has the digest of one that stays", async ({ page, service }) => {
  await page.goto("/#/playground");
  await page.getByRole("switch", { name: "Hop between fabrics" }).check();
  await ask(page, "Why is the sky blue?", 48);
  await expect(page.getByText("Same digest")).toBeVisible();
  const colors = (answer) =>
    page
      .locator(".answer")
      .nth(answer)
      .locator(".token")
      .evaluateAll((tokens) => new Set(tokens.map((token) => getComputedStyle(token).borderBottomColor)).size);
  expect([await colors(0), await colors(1)]).toEqual([2, 1]);
  const link = await page.getByRole("log").getByRole("link").first().getAttribute("href");
  const job = await service.json(`/v1/jobs/${link.split("/").at(-1)}`);
  expect(job.steps.length).toBeGreaterThan(2);
  await expect(page.locator(".notice code")).toHaveText(job.output.digest);
});

test("digests that differ are reported, and so is a stream that is cut short", async ({ page }) => {
  let edit = (body) => body.replace(/"digest":"[^"]+"/, `"digest":"${Math.random()}"`);
  await page.route("**/v1/chat/completions", async (route) =>
    route.fulfill({ body: edit(await (await route.fetch()).text()) }),
  );
  await page.goto("/#/playground");
  await page.getByRole("switch", { name: "Hop between fabrics" }).check();
  await ask(page, "One");
  await expect(page.getByRole("alert")).toContainText("The digests differ");
  await press(page, "New conversation");
  edit = (body) => body.slice(0, body.length / 2);
  await ask(page, "Two");
  await expect(page.getByRole("alert")).toContainText("cut short");
});

test("a request can be stopped, and a refusal names its cause", async ({ page }) => {
  await page.goto("/#/playground");
  await ask(page, "Too long", 1 << 20);
  await expect(page.getByRole("alert")).toContainText("context");
  await page.route("**/v1/chat/completions", () => {});
  await ask(page, "Never answered");
  await press(page, "Stop");
  await expect(page.getByText("Stopped.")).toBeVisible();
  await expect(page.getByLabel("Message")).toBeFocused();
});

test("random operands give predictions beside what was spent, and a nonce stays text", async ({ page }) => {
  await page.goto("/#/playground/tensors");
  await page.getByLabel("N", { exact: true }).fill("48");
  await page.getByLabel("Nonce").fill(MARKUP);
  await page.getByRole("switch", { name: "Cross-check" }).check();
  await press(page, "Run");
  await expect(page.getByText("int32 [256 × 48]")).toBeVisible();
  await expect(page.getByText("reference gave the same bits")).toBeVisible();
  await expect(page.getByRole("row", { name: /cpu\s*chosen predicted ≈/ })).toBeVisible();
  await expect(page.getByRole("row", { name: /Spent estimated ≈/ })).toBeVisible();
  await page.getByRole("link", { name: "See the receipt" }).click();
  await expect(page.getByRole("definition").filter({ hasText: MARKUP })).toHaveText(MARKUP);
  await expect(page.locator("main img, main b")).toHaveCount(0);

  await page.goBack();
  await page.getByLabel("Operation").selectOption("Softmax");
  await page.getByLabel("Fabric", { exact: true }).selectOption("reference");
  await press(page, "Run");
  await expect(page.getByText("float32 [64 × 4096]")).toBeVisible();
  await expect(region(page, "Ran on")).toContainText("referenceThe job named it");
  await page.getByLabel("Rows").fill("1000000");
  await press(page, "Run");
  await expect(page.getByRole("alert")).toContainText("Use smaller sizes");
});

test("dropped .npy files give their product, and a bad one is named", async ({ page }) => {
  await page.goto("/#/playground/tensors");
  await page.getByLabel("Operands").selectOption(".npy files");
  await drop(page, "Operand a", file("A.npy", npy("|i1", [2, 2], [1, 2, 3, 4])));
  await press(page, "Run");
  await expect(page.getByRole("alert")).toContainText("Choose a .npy file for the operand b");
  await drop(page, "Operand b", file("notes.txt", "not a tensor"));
  await press(page, "Run");
  await expect(page.getByRole("alert")).toContainText(/notes\.txt: .*npy/);
  await page.getByLabel("Operand b").setInputFiles(file("B.npy", npy("|i1", [2, 2], [5, 6, 7, 8])));
  await press(page, "Run");
  const output = await saved(page, "Download output.npy");
  expect([...new Int32Array(new Uint8Array(output.subarray(-16)).buffer)]).toEqual([19, 22, 43, 50]);
  await expect(page.getByText(createHash("sha256").update(output).digest("hex"))).toBeVisible();
});
