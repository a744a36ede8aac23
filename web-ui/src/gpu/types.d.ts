// The answers of /v1/conformance. Sizes and offsets are in bytes.

export type Group = "semantics" | "gemm" | "softmax" | "decode" | "refusal";

export interface Index {
  kernels: string;
  corpus_digest: string;
  shaders: { name: string; source: string }[];
  lists: Group[];
}

/** Any JSON value. Equal values name the same buffer. */
export type BufferName = unknown;

export interface Launch {
  shader: string;
  workgroups: [number, number];
  args: number[];
  buffers: BufferName[];
}

export interface Read {
  buffer: BufferName;
  offset: number;
  rows: number;
  stride: number;
  row_bytes: number;
  out_offset: number;
  out_stride: number;
}

export interface Job {
  resident: [BufferName, number][];
  scratch: [BufferName, number][];
  writes: { buffer: BufferName; offset: number; base64: string }[];
  submissions: Launch[][];
  reads: Read[];
}

export type Step =
  | { step: "run"; job: Job; offset: number }
  | { step: "hold"; jobs: [Job, number][]; copies: [number, number, number][] }
  | { step: "restore"; jobs: Job[] };

export interface Check {
  name: string;
  required: boolean;
  offset: number;
  size_bytes: number;
  expected: { base64: string } | { sha256: string } | { refusal: string };
  note: string | null;
}

export interface LaunchList {
  steps: Step[];
  output_bytes: number;
  refused: string | null;
  checks: Check[];
}
