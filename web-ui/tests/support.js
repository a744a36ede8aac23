// Starts the real binary, and fails any test whose page throws, breaks the security policy or leaves the origin.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";

import { test as base, expect } from "@playwright/test";

export { expect };

const UI_FOLDER = resolve(import.meta.dirname, "..");
const BINARY = process.env.JOULEMUX_BINARY ?? resolve(UI_FOLDER, "../target/debug/joulemux");

/** Only `cpu` and `reference` are admitted, whatever the machine has, and there is no counter. */
const ENVIRONMENT = {
  PATH: process.env.PATH,
  JOULEMUX_DATA: "data",
  JOULEMUX_SYSFS: "sys",
  JOULEMUX_CROSS_CHECK_RATE: "0",
  CUDA_VISIBLE_DEVICES: "-1",
  VK_DRIVER_FILES: "/no/driver.json",
};

export const GEMM = {
  op: "gemm",
  a: { dtype: "int8", shape: [2, 2], data: [1, 2, 3, 4] },
  b: { dtype: "int8", shape: [2, 2], data: [5, 6, 7, 8] },
};

/** Runs if it is ever taken for markup. */
export const MARKUP = `<img src=x onerror="document.title='ran'"><b>bold</b>`;

export class Service {
  folder = mkdtempSync(join(tmpdir(), "joulemux-ui-"));
  #options = { cwd: this.folder, env: { ...ENVIRONMENT, HOME: this.folder } };

  async start(flags = [], files = {}) {
    for (const [name, text] of Object.entries(files)) writeFileSync(join(this.folder, name), text, { mode: 0o600 });
    this.process = spawn(BINARY, ["serve", "--listen", "127.0.0.1:0", ...flags], this.#options);
    this.url = await new Promise((resolve, reject) => {
      let log = "";
      this.process.stderr.on("data", (text) => {
        if ((log += text).includes("ready; try")) resolve(/http:\/\/127\.0\.0\.1:\d+/.exec(log)[0]);
      });
      this.process.on("error", reject).on("exit", () => reject(new Error(`the service ended:\n${log}`)));
    });
    return this;
  }

  async stop() {
    if (this.process?.kill("SIGKILL")) await once(this.process, "exit");
    rmSync(this.folder, { recursive: true, force: true });
  }

  command(...words) {
    return execFileSync(BINARY, words, { ...this.#options, stdio: "pipe" });
  }

  async json(path, body, token) {
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const response = await fetch(
      this.url + path,
      body ? { method: "POST", body: JSON.stringify(body), headers } : { headers },
    );
    expect(response.ok, await response.clone().text()).toBe(true);
    return response.json();
  }

  job(options = {}, token = undefined) {
    return this.json("/v1/jobs", { ...GEMM, ...options }, token);
  }
}

export const test = base.extend({
  service: [
    // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from this pattern.
    async ({}, use) => {
      const service = new Service();
      await service
        .start(["--model", "synthetic:tiny"])
        .then(use)
        .finally(() => service.stop());
    },
    { scope: "worker" },
  ],
  // eslint-disable-next-line no-empty-pattern -- As above.
  spare: async ({}, use) => {
    const service = new Service();
    await use(service);
    await service.stop();
  },
  baseURL: ({ service }, use) => use(service.url),
  page: async ({ page }, use) => {
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
    page.on(
      "request",
      (request) => /^(blob:)?http:\/\/127\.0\.0\.1:/.test(request.url()) || faults.push(request.url()),
    );
    if (process.env.JOULEMUX_UI_FROM_FILES) await serveWorkingFiles(page);
    await use(page);
    await page.unrouteAll({ behavior: "ignoreErrors" });
    expect(faults).toEqual([]);
  },
});

/** Tests an edit without rebuilding the binary. */
async function serveWorkingFiles(page) {
  await page.route("**/ui/**", (route) => route.fulfill({ path: UI_FOLDER + route.request().url().split("/ui")[1] }));
}

/** Changes the real answer to each request that matches. */
export async function rewrite(page, pattern, edit) {
  await page.route(pattern, async (route) => {
    const response = await route.fetch();
    const json = await response.json();
    edit(json);
    await route.fulfill({ response, json });
  });
}

export const file = (name, content) => ({ name, mimeType: "application/octet-stream", buffer: Buffer.from(content) });

export const region = (page, name) => page.getByRole("region", { name, exact: true });

export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** Drops a file on a zone, as a drag from the desktop does. */
export async function drop(page, zone, { name, buffer }) {
  const dataTransfer = await page.evaluateHandle(
    ([name, bytes]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([new Uint8Array(bytes)], name));
      return transfer;
    },
    [name, [...buffer]],
  );
  await page.getByText(zone, { exact: true }).dispatchEvent("drop", { dataTransfer });
}

/** The bytes that a button saves. */
export async function saved(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, name)]);
  return Buffer.concat(await (await download.createReadStream()).toArray());
}
