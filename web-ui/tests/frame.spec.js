// What every page shares: headers, tokens, themes, the keyboard and a phone's width.

import axe from "axe-core";

import { expect, press, region, test } from "./support.js";

test("files come with a strict policy, and are cached by their content", async ({ request }) => {
  const page = await request.get("/");
  const policy = page.headers()["content-security-policy"];
  expect(policy).toContain("default-src 'none'; script-src 'self'; style-src 'self'");
  expect(policy).toContain("frame-ancestors 'none'");
  expect(policy).not.toMatch(/unsafe|data:|\*/);
  const headers = { "if-none-match": page.headers().etag };
  expect((await request.get("/", { headers })).status()).toBe(304);
  expect((await request.get("/ui/src/main.js", { headers })).status()).toBe(200);
  expect((await request.get("/ui/package.json")).status()).toBe(404);
});

test("the policy keeps a string from becoming markup", async ({ context }) => {
  const page = await context.newPage();
  await page.goto("/");
  await expect(page.evaluate(() => (document.body.innerHTML = "<b>x</b>"))).rejects.toThrow(/TrustedHTML/);
});

for (const [colorScheme, width] of [
  ["light", 1280],
  ["dark", 360],
]) {
  test(`every page is accessible and fits, in ${colorScheme} at ${width} pixels`, async ({ page, service }) => {
    const { id } = await service.job();
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    await page.goto("/");
    await page.evaluate(axe.source);
    const titles = {
      playground: "Playground",
      costs: "Costs",
      models: "Models",
      "playground/tensors": "Playground",
      receipts: "Receipts",
      [`receipts/${id}`]: "Receipt",
      verify: "Receipts",
      browser: "This browser",
      "": "Overview",
    };
    for (const [path, title] of Object.entries(titles)) {
      await page.goto(`/#/${path}`);
      await expect(page.getByRole("heading", { level: 1 })).toHaveText(title);
      await expect(page.getByRole("alert")).toHaveCount(0);
      const { violations } = await page.evaluate(() => window.axe.run({ preload: false, resultTypes: ["violations"] }));
      expect
        .soft(
          violations.map(({ id, nodes }) => [id, nodes[0].html, nodes[0].failureSummary]),
          path,
        )
        .toEqual([]);
      expect.soft(await page.evaluate(() => document.documentElement.scrollWidth), path).toBeLessThanOrEqual(width);
    }
  });
}

test("the keyboard reaches a page, and a chosen theme lasts", async ({ page }) => {
  await page.goto("/");
  for (const key of ["Tab", "Tab", "Tab", "Tab", "Enter"]) await page.keyboard.press(key);
  await expect(page).toHaveTitle("Costs · joulemux");
  await expect(page.getByRole("main")).toBeFocused();
  await expect(page.getByRole("link", { name: "Costs" })).toHaveAttribute("aria-current", "page");
  await page.getByLabel("Theme").selectOption("Dark");
  await page.reload();
  await expect(page.locator("html")).toHaveCSS("color-scheme", "dark");
  await page.goto("/#/nowhere");
  await expect(page.getByText("There is no such page")).toBeVisible();
});

test("a new service with tokens asks for one, shows its empty pages, and says when it is gone", async ({
  page,
  spare,
}) => {
  const [user, operator] = ["user-token-0123456789", "operator-token-0123456789"];
  await spare.start(["--tokens", "tokens"], { tokens: `ada ${user}\nroot ${operator} operator\n` });
  const enter = async (token) => {
    await page.getByLabel("Token", { exact: true }).fill(token);
    await page.keyboard.press("Enter");
  };
  await page.goto(spare.url);
  await expect(page.getByLabel("Token", { exact: true })).toBeFocused();
  await enter("wrong");
  await expect(page.getByRole("alert")).toContainText("That token was not accepted");
  await enter(user);
  await expect(region(page, "Energy of jobs")).toContainText("No job has run");

  await page.goto(`${spare.url}/#/playground`);
  await expect(page.getByText("This service has no model")).toBeVisible();
  await page.goto(`${spare.url}/#/receipts`);
  await page.reload();
  await expect(page.getByText("There are no receipts yet")).toBeVisible();

  await page.goto(`${spare.url}/#/costs`);
  await press(page, "Calibrate");
  await expect(page.getByRole("alert")).toContainText("operator");
  const calibration = page.waitForResponse("**/v1/calibrate");
  await enter(operator);
  expect((await calibration).status()).toBe(202);
  await expect(page.getByRole("alert")).toHaveCount(0);

  await press(page, "Forget token");
  await expect(page.getByText("This service needs a token")).toBeVisible();
  await page.goto(`${spare.url}/#/verify`);
  await expect(page.getByText("Drop a receipt")).toBeVisible();
  await page.goto(`${spare.url}/#/`);
  await enter(user);
  await expect(region(page, "cpu")).toBeVisible();
  await spare.stop();
  await expect(page.getByRole("alert")).toContainText("The service cannot be reached");
  await expect(region(page, "cpu")).toBeVisible();
});
