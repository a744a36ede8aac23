import { expect, press, rewrite, saved, test } from "./support.js";

/** Fewer lists make a quick run. */
const keepLists = (page, count) => rewrite(page, "**/v1/conformance/*", (index) => index.lists.splice(count));

async function run(page, kernels = "invocation") {
  await page.goto("/#/browser");
  await page.getByLabel("Kernels").selectOption(kernels);
  await press(page, "Run the corpus");
  await page.getByRole("button", { name: "Download the report" }).waitFor({ timeout: 0 });
  return JSON.parse(await saved(page, "Download the report"));
}

const faults = ({ outcomes }) => outcomes.filter(({ state }) => state !== "passed");

test("the browser's adapter passes the whole corpus", async ({ page }) => {
  const report = await run(page);
  expect(faults(report)).toEqual([]);
  await expect(page.getByText("This adapter gives the bits of the reference")).toBeVisible();
  await expect(page.getByText(report.adapter.architecture, { exact: true })).toBeVisible();
  const onDevice = report.outcomes.filter(({ ranOnDevice }) => ranOnDevice).map(({ name }) => name);
  const samples = [
    "wgsl long loop",
    "int8 batch",
    "f32 overflow",
    "softmax 6 rows",
    "decode prefill, steps and a moved cache",
  ];
  expect(onDevice).toEqual(expect.arrayContaining(samples));
  expect(onDevice).not.toContain("int8 one deeper");
  expect([report.listsDone, report.compilations]).toEqual([report.lists, 20]);
});

test("the kernels for real GPUs give the same bits here", async ({ page, service }) => {
  const { lists } = await service.json("/v1/conformance/workgroup");
  const numbers = ["gemm", "softmax", "decode"].map((group) => lists.indexOf(group));
  await keepLists(page, numbers.length);
  await page.route("**/workgroup/*", (route) => {
    const url = route.request().url();
    return route.continue({ url: url.replace(/\d+$/, (number) => numbers[number]) });
  });
  const report = await run(page, "workgroup");
  expect(report.outcomes.map(({ name, state }) => [name.split(" ")[0], state])).toEqual([
    ["int8", "passed"],
    ["softmax", "passed"],
    ["decode", "passed"],
  ]);
});

test("a corrupted expectation shows as a mismatch", async ({ page }) => {
  await keepLists(page, 5);
  const expectations = {
    1: { base64: Buffer.from(new Int32Array([19, 22, 44, 50]).buffer).toString("base64") },
    2: { sha256: "0".repeat(64) },
    3: { refusal: "non_finite" },
  };
  for (const [number, expected] of Object.entries(expectations)) {
    await rewrite(page, `**/invocation/${number}`, ({ checks }) => (checks[0].expected = expected));
  }
  expect(faults(await run(page))).toHaveLength(3);
  await expect(page.getByRole("alert")).toContainText("3 mismatches");
  await expect(page.getByRole("alert")).toContainText("int8 2x2: word 2 is 0x0000002b, expected 0x0000002c");
  await expect(page.getByText("gives the bits of the reference")).toHaveCount(0);
});

test("the bits come from the shaders, and a device's errors are reported", async ({ page }) => {
  await rewrite(page, "**/v1/conformance/*", ({ lists, shaders }) => {
    lists.splice(3);
    for (const shader of shaders) {
      shader.source =
        shader.name === "semantics" ? "not WGSL" : shader.source.replaceAll("dot4I8Packed(", "1 + dot4I8Packed(");
    }
  });
  await rewrite(page, "**/invocation/2", ({ steps }) => steps.at(-1).job.submissions[0][0].buffers.pop());
  const { outcomes } = await run(page);
  expect(outcomes.slice(-3).map(({ state }) => state)).toEqual(["failed", "mismatch", "failed"]);
  await expect(page.getByRole("alert").last()).toContainText(/Device errors.*parsing WGSL.*deepest sum.*entries/s);
});

test("a lost device ends the run without a verdict", async ({ page }) => {
  await page.addInitScript(() => {
    const { requestDevice } = GPUAdapter.prototype;
    GPUAdapter.prototype.requestDevice = async function () {
      return (window.device = await requestDevice.call(this));
    };
  });
  await page.route("**/invocation/1", (route) =>
    page.evaluate(() => window.device.destroy()).then(() => route.continue()),
  );
  await run(page);
  await expect(page.getByRole("alert")).toContainText("the device was lost");
  await expect(page.getByText("The run is incomplete")).toBeVisible();
});

test("a browser without an adapter is told why", async ({ page }) => {
  await page.addInitScript(() => (navigator.gpu.requestAdapter = async () => null));
  await page.goto("/#/browser");
  await expect(page.getByRole("status")).toContainText("it offers no adapter");
});

test("a list that does not exist is not found", async ({ request }) => {
  expect((await (await request.get("/v1/conformance/other")).json()).detail).toContain("invocation or workgroup");
  expect((await request.get("/v1/conformance/invocation/9999")).status()).toBe(404);
});
