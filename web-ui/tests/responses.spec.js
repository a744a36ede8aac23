// The browser and `joulemux verify` must give one verdict on a response.

import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { isSame, parseExactJson } from "../src/verify/json.js";
import { trustPublished } from "../src/verify/keys.js";
import { verify } from "../src/verify/verify.js";
import { GEMM, drop, expect, file, test } from "./support.js";

const DECODE = { op: "decode", model: "synthetic:tiny", prompt: "Hello", max_tokens: 3, temperature: 0.9, seed: 7 };
const SOFTMAX = { op: "softmax", x: { dtype: "float32", shape: [3], data: [0.1, -2, "-inf"] } };

const utf8 = (text) => new TextEncoder().encode(text);

function edited(response, edit) {
  const copy = structuredClone(response);
  edit(copy);
  return JSON.stringify(copy);
}

/** Gives a function that judges a response in both ways, and returns the step that failed, if one did. */
async function judges(service) {
  service.command("keys", "export", "both");
  const trust = await trustPublished(await service.json("/v1/keys"));
  const byCommand = (text) => {
    writeFileSync(join(service.folder, "response.json"), text);
    try {
      return JSON.parse(service.command("verify", "response.json", "--trust", "both", "--json"));
    } catch (error) {
      return JSON.parse(error.stdout);
    }
  };
  return async (text, label) => {
    const [{ steps }, { verified, output_checked = false }] = [await verify(utf8(text), trust), byCommand(text)];
    const failed = steps.find(({ state }) => state === "failed")?.name;
    const isOutputTicked = steps.some(({ name, state }) => name === "Output" && state === "passed");
    expect([!failed, isOutputTicked], label).toEqual([verified, output_checked]);
    return failed;
  };
}

/** The path to each value, in the first item of each list. */
function paths(value) {
  const children = typeof value === "object" && value ? Object.entries(value) : [];
  const visited = Array.isArray(value) ? children.slice(0, 1) : children;
  return visited.flatMap(([key, child]) => [[key], ...paths(child).map((path) => [key, ...path])]);
}

function changed(value) {
  if (typeof value === "number") return value + 1;
  return typeof value === "string" ? `1${value}` : "something else";
}

test("every field of a response is judged as the command judges it", async ({ service }) => {
  const judge = await judges(service);
  const jobs = [{ ...GEMM, cross_check: true }, { ...GEMM, output: "base64" }, { ...GEMM, output: "ref" }, SOFTMAX];
  for (const [index, job] of [...jobs, { ...DECODE, logprobs: 1 }].entries()) {
    const response = await service.json("/v1/jobs", job);
    expect(await judge(JSON.stringify(response), "unchanged")).toBeUndefined();
    // Only the output differs between the jobs after the first.
    const isCovered = ([field]) => field === "receipt" || (index > 0 && ["route", "energy"].includes(field));
    for (const path of paths(response).filter((path) => !isCovered(path))) {
      const [parent, key] = [(copy) => path.slice(0, -1).reduce((value, key) => value[key], copy), path.at(-1)];
      const put = (value) => edited(response, (copy) => (parent(copy)[key] = value));
      const failed = await judge(put(changed(parent(response)[key])), `${path} changed`);
      expect(Boolean(failed), `${path} changed`).toBe(path[0] !== "warnings");
      await judge(put(undefined), `${path} removed`);
      await judge(put(null), `${path} made null`);
    }
  }
});

test("an output counts by its values, however they are written", async ({ service }) => {
  const [judge, response] = [await judges(service), await service.job()];
  const withOutput = (fields) => edited(response, (copy) => Object.assign(copy.output, fields));
  const withData = (text) => withOutput({ data: "DATA" }).replace('"DATA"', text);
  for (const text of ["[[19,22],[43,50]]", "[19.0,2.2e1,43,50]"]) {
    expect(await judge(withData(text), text)).toBeUndefined();
  }
  const wrong = ["[19.5,22,43,50]", "[4294967315,22,43,50]", '["19",22,43,50]', "[[19,22,43],[50]]", "[19,22,43,50,0]"];
  for (const text of wrong) expect(await judge(withData(text), text)).toBe("Output");
  for (const fields of [{ base64: "AAAA" }, { ref: response.output.digest }, { values: [1, 2, 3, 4] }]) {
    expect(await judge(withOutput(fields), JSON.stringify(fields))).toBe("Output");
  }
});

test("a response cannot borrow a receipt, or gain a field that is always signed", async ({ service }) => {
  const [judge, response, twin] = [await judges(service), await service.job(), await service.job()];
  const [{ id }] = (await service.json("/v1/receipts?kind=admission")).receipts;
  const admission = await service.json(`/v1/receipts/${id}`);
  const texts = [
    JSON.stringify({ ...response, receipt: twin.receipt }),
    JSON.stringify({ receipt: admission }),
    JSON.stringify({ ...response, cross_check: { fabric: "reference", agreed: true, quarantined: [] } }),
    JSON.stringify({ ...response, cached_tokens: 0 }),
  ];
  for (const text of texts) expect(await judge(text, text.slice(-80))).toBe("Response");
});

test("integers are compared to their last digit", () => {
  const read = (text) => parseExactJson(utf8(text));
  expect(read('{"a": [18446744073709551615, -1, -0, 1.0, "2"]}')).toEqual({ a: [2n ** 64n - 1n, -1n, -0, 1, "2"] });
  expect(isSame(read("[9007199254740992]"), read("[9007199254740993]"))).toBe(false);
  expect(() => read(String.raw`"\ud83d"`)).toThrow("not valid JSON");
});

test("the page fails an edited response, and shows none of its claims", async ({ page, service }) => {
  const [product, chat] = [await service.job(), await service.json("/v1/jobs", DECODE)];
  const cases = [
    [product, (copy) => (copy.energy.above_idle_uj += 1), "its energy is not what was signed"],
    [product, (copy) => (copy.output.data[3] = 51), "the response's output has the SHA-256"],
    [chat, (copy) => (copy.output.text = "Yes"), "its output is not what was signed"],
    [chat, (copy) => (copy.transcript += " "), "the transcript has the SHA-256"],
    [chat, (copy) => (copy.receipt = product.receipt), "is not what was signed"],
  ];
  await page.goto("/#/verify");
  for (const [response, edit, message] of cases) {
    await drop(page, "Receipt", file("job.json", JSON.stringify(response)));
    await expect(page.locator(".steps .passed")).toHaveCount(10);
    await drop(page, "Receipt", file("job.json", edited(response, edit)));
    await expect(page.getByRole("alert")).toContainText(message);
    await expect(page.getByText(/Verified|Energy above idle/)).toHaveCount(0);
  }
});
