import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";

import { Service, expect, press, region, test } from "./support.js";

// Debian puts it where only root looks.
const NATS_SERVER = [...process.env.PATH.split(":"), "/usr/sbin"]
  .map((dir) => join(dir, "nats-server"))
  .find(existsSync);

function portOf(nats) {
  return new Promise((resolve, reject) => {
    let log = "";
    nats.stderr.on("data", (text) => {
      if ((log += text).includes("Server is ready")) resolve(/client connections on 127\.0\.0\.1:(\d+)/.exec(log)[1]);
    });
    nats.on("exit", () => reject(new Error(`the NATS server ended:\n${log}`)));
  });
}

test("another node's fabric is shown and can be pinned, and a lost broker is reported", async ({ page, spare }) => {
  test.skip(!NATS_SERVER && !process.env.JOULEMUX_TEST_REQUIRE?.includes("nats"), "there is no nats-server");
  const [a, b] = [spare, new Service()];
  const nats = spawn(NATS_SERVER, ["-js", "-a", "127.0.0.1", "-p", "-1", "-sd", b.folder]);
  try {
    const flags = ["--no-idle-calibration", "--nats", `nats://127.0.0.1:${await portOf(nats)}`, "--node"];
    await Promise.all([a.start([...flags, "a"]), b.start([...flags, "b"])]);
    await page.goto(a.url);
    await expect(region(page, "b/cpu")).toContainText(/admitted.*Node\s*b/s);

    await page.goto(`${a.url}/#/playground/tensors`);
    await page.getByLabel("Fabric", { exact: true }).selectOption("b/cpu");
    await press(page, "Run");
    await expect(region(page, "Ran on")).toContainText("b/cpu");
    await page.getByRole("link", { name: "See the receipt" }).click();
    await expect(page.getByText("Verified in this browser")).toBeVisible();

    nats.kill("SIGKILL");
    await page.goto(`${a.url}/#/`);
    await expect(page.getByText("a is apart from its cluster")).toBeVisible();
    await expect(region(page, "b/cpu")).toContainText("unavailable");
  } finally {
    nats.kill("SIGKILL");
    await b.stop();
  }
});
