// The parts of the API's answers that the UI reads. /openapi.json describes them whole.

export type Method = "measured" | "apportioned" | "calibrated" | "estimated";

export interface Answers {
  fabrics: { fabrics: Fabric[]; calibration_faults?: string[]; cluster?: Membership };
  statistics: Statistics;
  costs: { costs: Cost[] };
  models: { data: { id: string; max_model_len: number | null }[] };
  receipts: { receipts: ReceiptSummary[]; next_cursor: string | null };
  keys: PublishedKeys;
}

export interface Membership {
  node: string;
  joined: boolean;
  reason: string | null;
}

export interface Fabric {
  id: string;
  /** Present if it is another node's. */
  node?: string;
  device: string | null;
  driver: string | null;
  status: string;
  reason: string | null;
  fix: string | null;
  meter: { domain: string; source: string; scope: string; reason: string | null; fix: string | null } | null;
  power_mw: number | null;
  calibrating: boolean;
  models: string[];
}

export interface Snapshot {
  at_us: number;
  jobs: number;
  above_idle_uj: number;
  estimated_uj: number;
  power_mw: Record<string, number>;
}

export interface Statistics {
  energy: { fabric: string; operation: string; method: Method; above_idle_uj: number }[];
  jobs: { operation: string; status: string; count: number }[];
  fabrics: { fabric: string; queue_depth: number }[];
  mismatches: number;
  predicted: {
    jobs: number;
    chosen_uj: number;
    fixed: { fabric: string; jobs: number; energy_uj: number; chosen_uj: number }[];
  };
  history: Snapshot[];
}

export interface Cost {
  fabric: string;
  operation: string;
  size: number;
  threads: number;
  duration_ns: number;
  spread_percent: number;
  samples: number;
  energy_uj: number;
  uncertainty_uj: number;
  method: Method;
}

export interface Charge {
  method: Method;
  above_idle_uj: number;
  total_uj: number;
  uncertainty_uj: number;
}

export interface Energy extends Charge {
  parts: (Charge & { fabric: string; domain: string; time_ns: number })[];
}

export interface Prediction {
  energy_uj: number;
  uncertainty_uj: number;
  method: Method;
  duration_us: number;
}

export interface Route {
  fabric: string;
  objective: string;
  reason: string;
  candidates: ({ fabric: string; excluded?: string } & (Prediction | { energy_uj: undefined }))[];
}

export interface TensorSummary {
  dtype: string;
  shape: number[];
  digest: string;
}

export interface Run {
  fabric: string;
  count: number;
}

/** What a job's response and its receipt share. */
export interface Job {
  id: string;
  status: string;
  fabric: string;
  route: Route;
  energy: Energy;
  timing: { queue_us: number; run_us: number };
  cross_check?: { fabric: string; agreed: boolean };
}

export interface TensorJob extends Job {
  output: TensorSummary & { data?: number[] };
  warnings: string[];
}

/** The predicate of a job's receipt. A job that failed may have reached no fabric. */
export interface Claims extends Partial<Job> {
  op?: string;
  caller?: string;
  nonce?: string | null;
  finished_at?: string;
  software?: string;
  error?: { code: string };
  fabrics?: { id: string; device: string; driver: string; meter: { source: string; scope: string } }[];
  failures?: { fabric: string; error: string }[];
  inputs?: Record<string, TensorSummary>;
  output?: TensorSummary;
  model?: { name: string };
  prompt_tokens?: number;
  steps?: Run[];
}

export interface ReceiptSummary extends Omit<Claims, "energy"> {
  id: string;
  kind: string;
  log_index: number;
  energy?: Charge;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  energy: Energy;
  receipt_id: string;
  digest: string;
  steps: Run[];
  seed: string;
  warnings: string[];
}

export interface ChatChunk {
  choices: { delta: { content?: string }; finish_reason: string | null }[];
  fabric?: string;
  usage?: Usage | null;
}

export interface PublishedKey {
  pem: string;
  first_index: number;
  last_index?: number;
}

export interface PublishedNode {
  log_key: string;
  receipt_key: PublishedKey;
  past_receipt_keys: PublishedKey[];
}

export interface PublishedKeys extends PublishedNode {
  peers: PublishedNode[];
}
