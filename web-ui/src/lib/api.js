// The service's public API. Paths are relative, so the UI also works under a proxy's prefix.

import { Setting } from "./setting.js";

/** @import { Answers, ChatChunk } from "./types.js" */

/** The bearer token, which is gone when the tab closes. */
export const token = new Setting("joulemux-token", "sessionStorage");

export class ApiError extends Error {
  /**
   * @param {string} code The problem's code, or `unreachable`.
   * @param {string} detail
   */
  constructor(code, detail) {
    super(detail);
    this.code = code;
  }
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
export async function request(path, options = {}) {
  const headers = token.value ? { authorization: `Bearer ${token.value}` } : undefined;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted
      ? error
      : new ApiError("unreachable", "Check that `joulemux serve` is still running.");
  });
  if (response.ok) return response;
  const { code, detail } = await response.json().catch(() => ({}));
  throw new ApiError(code ?? "http", detail ?? `${path} answered with the status ${response.status}`);
}

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {AbortSignal} [signal]
 * @param {string} rest What follows the name in the address.
 * @returns {Promise<Answers[Name]>}
 */
export async function get(name, signal, rest = "") {
  return (await request(`v1/${name}${rest}`, { signal })).json();
}

/**
 * @param {string} path
 * @param {Blob | object} [body]
 * @param {AbortSignal} [signal]
 */
export function post(path, body, signal) {
  return request(path, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body), signal });
}

/**
 * The chunks of a streamed chat completion. A stream that ends early is an error.
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<ChatChunk>}
 */
export async function* streamChat(body, signal) {
  const response = await post("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; (read = await reader?.read()) && !read.done;) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("unreachable", "The answer was cut short.");
}
