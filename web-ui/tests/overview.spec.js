import { expect, press, region, rewrite, test } from "./support.js";

test("each fabric shows its status, and what is missing shows its reason and fix", async ({ page, service }) => {
  await page.goto("/");
  const { fabrics } = await service.json("/v1/fabrics");
  expect(fabrics.map(({ status }) => status)).toEqual(expect.arrayContaining(["admitted", "unavailable"]));
  for (const { id, status, reason, fix, meter } of fabrics) {
    for (const text of [status, reason, fix, meter?.scope].filter(Boolean)) {
      await expect(region(page, id)).toContainText(text.replaceAll("`", ""));
    }
    if (meter) await expect(page.getByText(meter.fix.replaceAll("`", ""))).toHaveCount(1);
  }
});

test("jobs appear by themselves, and joules without a counter look estimated", async ({ page, service }) => {
  await page.goto("/");
  const jobs = region(page, "Jobs").locator(".figure");
  const before = Number(await jobs.textContent());
  await service.job();
  await expect(jobs).toHaveText(String(before + 1));
  await expect(region(page, "Power now")).toContainText("No counter has a reading");
  await expect(region(page, "Energy of jobs")).toContainText(/≈.*J.*estimated/);
  await expect(region(page, "Saved by routing")).toContainText(/predicted.*cpu alone/);
  await expect(page.getByRole("img", { name: "over time" })).toHaveCount(3);
  await expect(page.getByText("From counters")).toHaveCount(0);
});

test("a counter's figures look different, and a saving is against the best fabric", async ({ page }) => {
  await rewrite(page, "**/v1/fabrics", ({ fabrics }) =>
    fabrics.forEach((fabric) => (fabric.power_mw = fabric.meter && 42_500)),
  );
  await rewrite(page, "**/v1/statistics", (statistics) => {
    statistics.history = [];
    statistics.energy = [
      { fabric: "cpu", operation: "gemm", method: "measured", above_idle_uj: 2_500_000 },
      { fabric: "cpu", operation: "calibration", method: "estimated", above_idle_uj: 9_000_000 },
    ];
    const fixed = [
      { fabric: "cpu", jobs: 10, energy_uj: 9000, chosen_uj: 3000 },
      { fabric: "cuda:0", jobs: 10, energy_uj: 4000, chosen_uj: 3000 },
      { fabric: "webgpu:0", jobs: 1, energy_uj: 10, chosen_uj: 10 },
    ];
    statistics.predicted = { jobs: 10, chosen_uj: 3000, fixed };
  });
  await page.goto("/");
  // `cpu` and `reference` share one meter, which counts once.
  await expect(region(page, "Power now")).toContainText(/42.5\sW\s*measured/);
  await expect(region(page, "Energy of jobs").locator(".figure")).toHaveText("2.5 J");
  await expect(region(page, "Saved by routing")).toContainText(/≈\s1\smJ\s*predicted 25% less than cuda:0 alone/);
  const rows = page.getByRole("group", { name: "Energy by fabric and work" });
  await expect(rows.getByText("2.5 J")).toHaveCSS("font-style", "normal");
  await expect(rows.getByText("≈ 9 J")).toHaveCSS("font-style", "italic");
});

test("a quarantined fabric offers to be tested again, and keeps the focus meanwhile", async ({ page, service }) => {
  await rewrite(
    page,
    "**/v1/fabrics",
    ({ fabrics }) => (fabrics.find(({ id }) => id === "cpu").status = "quarantined"),
  );
  await page.goto("/");
  const button = page.getByRole("button", { name: "Test again and readmit" });
  await button.focus();
  const before = await region(page, "Jobs").textContent();
  await service.job();
  await expect(region(page, "Jobs")).not.toHaveText(before);
  await expect(button).toBeFocused();
  const request = page.waitForRequest("**/v1/fabrics/cpu/readmit");
  await press(page, "Test again and readmit");
  expect((await request).method()).toBe("POST");
});
