//! The jobs. Their bodies are made once and most answers are searched, not parsed, to leave the CPU to the service.

use std::time::{Duration, Instant};

use joulemux_kernels::random::{floats, int8s};
use serde_json::{Value, json};

use crate::client::{Connection, RequestError, TIMEOUT};

const SIDE: usize = 64;
/// Uploads repeat, so that the service's caches fill early and any later growth is a leak.
const DISTINCT_WEIGHTS: usize = 251;
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const BUNDLE: &str = "\"inclusionProof\"";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Workload {
    /// 4 × 4 int8 GEMMs
    Small,
    /// GEMM, softmax, decode, streams, asynchronous jobs and uploads
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum JobKind {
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
    pub(crate) fn kind(self, request_number: usize) -> JobKind {
        use JobKind::*;
        match self {
            Self::Small => Small,
            Self::Mixed => {
                [Small, Gemm, Decode, Small, Softmax, Async, Small, Stream, Gemm, Upload][request_number % 10]
            }
        }
    }
}

pub(crate) struct JobBodies {
    small: String,
    gemm: String,
    softmax: String,
    decode: String,
    stream: String,
    row: Value,
}

impl JobBodies {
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
    pub(crate) fn run(
        &self,
        kind: JobKind,
        request_number: usize,
        connection: &mut Connection,
    ) -> Result<(), RequestError> {
        let job = match kind {
            JobKind::Small => &self.small,
            JobKind::Gemm => &self.gemm,
            JobKind::Softmax => &self.softmax,
            JobKind::Decode => &self.decode,
            JobKind::Upload => {
                let stored =
                    parse(&connection.post("/v1/tensors", &[], &weight_file(request_number % DISTINCT_WEIGHTS))?);
                &json!({"op": "gemm", "a": self.row, "b": {"ref": stored["ref"]}}).to_string()
            }
            JobKind::Stream => {
                let events = connection.post("/v1/chat/completions", &[], self.stream.as_bytes())?;
                return expect(events, ["\"receipt_id\"", "data: [DONE]"]);
            }
            JobKind::Async => return expect_success(self.run_async(connection)?),
        };
        expect_success(connection.post("/v1/jobs", &[], job.as_bytes())?)
    }

    fn run_async(&self, connection: &mut Connection) -> Result<String, RequestError> {
        let accepted = parse(&connection.post("/v1/jobs", &[("prefer", "respond-async")], self.softmax.as_bytes())?);
        let path = format!("/v1/jobs/{}", accepted["id"].as_str().unwrap_or_default());
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
            match connection.get(&path) {
                Err(RequestError::Overloaded) => {}
                Ok(job) if job.contains(r#""status":"queued""#) || job.contains(r#""status":"running""#) => {}
                ended => return ended,
            }
        }
        Err(RequestError::Failed(format!("{path} did not end")))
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

fn expect_success(answer: String) -> Result<(), RequestError> {
    expect(answer, [r#""status":"succeeded""#, BUNDLE])
}

fn expect(answer: String, needles: [&str; 2]) -> Result<(), RequestError> {
    match needles.into_iter().find(|needle| !answer.contains(needle)) {
        Some(needle) => Err(RequestError::Failed(format!("no {needle} in {answer}"))),
        None => Ok(()),
    }
}
