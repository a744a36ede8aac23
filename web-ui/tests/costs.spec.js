import { crossovers } from "../src/lib/crossovers.js";
import { si } from "../src/lib/format.js";
import { expect, rewrite, test } from "./support.js";

const SIZES = [1e2, 1e4, 1e6];
const curve = (fabric, cost, sizes = SIZES) => ({ fabric, points: sizes.map((size) => [size, cost(size)]) });

test("each operation has its charts and figures, and is kept in the address", async ({ page, service }) => {
  const { costs } = await service.json("/v1/costs");
  await page.goto("/#/costs");
  await page.getByLabel("Operation").selectOption("Softmax");
  await page.reload();
  await expect(page.getByRole("heading", { name: "Time by size, in values" })).toBeVisible();
  await expect(page.getByRole("img", { name: "against size" })).toHaveCount(2);
  const timed = costs.filter(({ operation }) => operation === "softmax").length;
  await expect(page.getByRole("group", { name: "Costs" }).locator("tbody tr")).toHaveCount(timed);
  await expect(page.getByText(/No crossover.*The cheapest is cpu\. estimated/)).toBeVisible();
});

test("a crossover is named where one fabric overtakes another", async ({ page }) => {
  await rewrite(page, "**/v1/costs", (answer) => {
    const cost = (fabric, size, energy_uj) => ({
      ...answer.costs[0],
      operation: "gemm_i8",
      method: fabric === "cpu" ? "estimated" : "calibrated",
      fabric,
      size,
      energy_uj,
    });
    answer.costs = SIZES.flatMap((size) => [cost("cpu", size, size), cost("cuda:0", size, 3000)]);
  });
  await page.goto("/#/costs");
  await expect(page.getByText("overtakes")).toHaveText(
    "cuda:0 overtakes cpu at the ring, near 3 k multiply-adds. estimated",
  );
});

test("a crossover lies on the lowest curve, and within what was timed", () => {
  const [cpu, gpu] = [curve("cpu", (size) => size), curve("gpu", () => 5000, [1e3, 1e7])];
  const near = (value) => expect.closeTo(value, 6);
  expect(crossovers([cpu, gpu])).toEqual([{ size: near(5000), cost: near(5000), from: "cpu", to: "gpu" }]);
  expect(crossovers([cpu, curve("gpu", () => 1e4)]).map(({ size }) => size)).toEqual([1e4]);
  expect(crossovers([cpu, gpu, curve("free", () => 1)])).toEqual([]);
  expect(crossovers([cpu, curve("gpu", () => 5000, [1e5, 1e7])])).toEqual([]);
  expect(crossovers([cpu, { ...gpu, fabric: "cpu" }])).toEqual([]);
});

test("a figure has three digits and the right prefix", () => {
  const figures = [0, 1e-12, 1e-6, 0.001, 0.9996, 999.6, -0.0123456, 1e6].map((value) =>
    si(value, "J").replace("\u00a0", " "),
  );
  expect(figures).toEqual(["0 J", "0.001 nJ", "1 µJ", "1 mJ", "1 J", "1 kJ", "-12.3 mJ", "1 MJ"]);
});
