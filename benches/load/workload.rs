//! The jobs. Their bodies are made once and most answers are searched, not parsed, to leave the CPU to the service.

use std::time::{Duration, Instant};

use joulemux_kernels::random::{floats, int8s};
use serde_json::{Value, json};

use crate::client::{Client, Fault, PATIENCE};

const SIDE: usize = 64;
/// Uploads repeat, so that the service's caches fill early and any later growth is a leak.
const DISTINCT_WEIGHTS: usize = 251;
const POLL: Duration = Duration::from_millis(25);
const BUNDLE: &str = "\"inclusionProof\"";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Workload {
    /// 4 × 4 int8 GEMMs
    Small,
    /// GEMM, softmax, decode, streams, asynchronous jobs and uploads
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Small,
    Gemm,
    Softmax,
    Decode,
    Stream,
    /// From the 202 to the poll that has the result.
    Async,
    /// A weight, and then a GEMM that names it.
    Upload,
}

impl Workload {
    pub(crate) fn kind(self, turn: usize) -> Kind {
        use Kind::*;
        match self {
            Self::Small => Small,
            Self::Mixed => [Small, Gemm, Decode, Small, Softmax, Async, Small, Stream, Gemm, Upload][turn % 10],
        }
    }
}

pub(crate) struct Jobs {
    small: String,
    gemm: String,
    softmax: String,
    decode: String,
    stream: String,
    row: Value,
}

impl Jobs {
    pub(crate) fn new(model: &str) -> Self {
        let int8 = |rows, cols| json!({"dtype": "int8", "shape": [rows, cols], "data": int8s(1, rows * cols)});
        let float32 =
            |rows, cols| json!({"dtype": "float32", "shape": [rows, cols], "data": floats(2, rows * cols, [-3, 2])});
        let messages = json!([{"role": "user", "content": "Why is the sky blue?"}]);
        Self {
            small: json!({"op": "gemm", "a": int8(4, 4), "b": int8(4, 4)}).to_string(),
            gemm: json!({"op": "gemm", "a": float32(16, SIDE), "b": float32(SIDE, SIDE)}).to_string(),
            softmax: json!({"op": "softmax", "x": float32(4, 256)}).to_string(),
            decode: json!({"op": "decode", "model": model, "prompt": "Once upon a time", "max_tokens": 16}).to_string(),
            stream: json!({"model": model, "messages": messages, "max_tokens": 16, "stream": true,
                "stream_options": {"include_usage": true}})
            .to_string(),
            row: int8(1, SIDE),
        }
    }

    /// Succeeds if the job did, and has a receipt.
    pub(crate) fn run(&self, kind: Kind, turn: usize, client: &mut Client) -> Result<(), Fault> {
        let job = match kind {
            Kind::Small => &self.small,
            Kind::Gemm => &self.gemm,
            Kind::Softmax => &self.softmax,
            Kind::Decode => &self.decode,
            Kind::Upload => {
                let stored = parse(&client.post("/v1/tensors", &[], &weight_file(turn % DISTINCT_WEIGHTS))?);
                &json!({"op": "gemm", "a": self.row, "b": {"ref": stored["ref"]}}).to_string()
            }
            Kind::Stream => {
                let events = client.post("/v1/chat/completions", &[], self.stream.as_bytes())?;
                return expect(events, ["\"receipt_id\"", "data: [DONE]"]);
            }
            Kind::Async => return expect_success(self.run_async(client)?),
        };
        expect_success(client.post("/v1/jobs", &[], job.as_bytes())?)
    }

    fn run_async(&self, client: &mut Client) -> Result<String, Fault> {
        let accepted = parse(&client.post("/v1/jobs", &[("prefer", "respond-async")], self.softmax.as_bytes())?);
        let (path, began) = (format!("/v1/jobs/{}", accepted["id"].as_str().unwrap_or_default()), Instant::now());
        while began.elapsed() < PATIENCE {
            std::thread::sleep(POLL);
            match client.get(&path) {
                Err(Fault::Overloaded) => {}
                Ok(job) if job.contains(r#""status":"queued""#) || job.contains(r#""status":"running""#) => {}
                ended => return ended,
            }
        }
        Err(Fault::Error(format!("{path} did not end")))
    }
}

fn weight_file(seed: usize) -> Vec<u8> {
    let header = format!("{{'descr': '|i1', 'fortran_order': False, 'shape': ({SIDE}, {SIDE}), }}\n");
    let mut file = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    file.extend(int8s(seed as u64, SIDE * SIDE).into_iter().map(i8::cast_unsigned));
    file
}

fn parse(answer: &str) -> Value {
    serde_json::from_str(answer).unwrap_or_default()
}

fn expect_success(answer: String) -> Result<(), Fault> {
    expect(answer, [r#""status":"succeeded""#, BUNDLE])
}

fn expect(answer: String, marks: [&str; 2]) -> Result<(), Fault> {
    match marks.into_iter().find(|mark| !answer.contains(mark)) {
        Some(mark) => Err(Fault::Error(format!("no {mark} in {answer}"))),
        None => Ok(()),
    }
}
