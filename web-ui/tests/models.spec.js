// Loading and unloading models.

import { MARKUP, expect, press, test } from "./support.js";

test("an operator loads and unloads models, and their names stay text", async ({ page, spare }) => {
  const [user, operator] = ["user-token-0123456789", "operator-token-0123456789"];
  await spare.start(["--tokens", "tokens"], { tokens: `ada ${user}\nroot ${operator} operator\n` });
  const enter = async (label, text) => {
    await page.getByLabel(label, { exact: true }).fill(text);
    await page.keyboard.press("Enter");
  };
  const served = async () => (await spare.json("/v1/models", undefined, user)).data.map(({ id }) => id);
  const odd = "a/<b>?#%20</b>";
  await page.goto(`${spare.url}/#/models`);
  await enter("Token", user);
  await expect(page.getByText("This service has no model")).toBeVisible();

  await enter("Name", `${odd}=synthetic:tiny`);
  await expect(page.getByRole("alert")).toContainText("operator");
  expect(await served()).toEqual([]);
  await enter("Token", operator);
  await expect(page.getByRole("row").filter({ hasText: odd })).toContainText("cpu");
  await enter("Name", "second=synthetic:tiny");
  await expect(page.getByText("second is ready")).toBeVisible();
  await enter("Name", `<${MARKUP}`);
  await expect(page.getByRole("alert")).toContainText(MARKUP);

  await press(page, `Unload ${odd}`);
  await expect(page.getByRole("row").filter({ hasText: odd })).toHaveCount(0);
  expect(await served()).toEqual(["second"]);
  await press(page, "Unload second");
  await expect(page.getByText("This service has no model")).toBeVisible();
});
