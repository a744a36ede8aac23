// The headings that two pages share.

import { heading, tabs } from "./layout.js";

/** @param {string} current */
export function playgroundHeading(current) {
  const views = tabs({ "#/playground": "Chat", "#/playground/tensors": "GEMM and softmax" }, current);
  return heading("Playground", "Run a job, and see where it went and what it cost.", views);
}

/** @param {string} current */
export function receiptsHeading(current) {
  const views = tabs({ "#/receipts": "Log", "#/verify": "Verify a file" }, current);
  return heading("Receipts", "Every job is signed, and entered in an append-only log.", views);
}
