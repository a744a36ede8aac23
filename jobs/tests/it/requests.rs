//! Jobs and files as a caller writes them, and answers as it reads them.

use joulemux_engine::{Job, random_seed};
use joulemux_jobs::{Answer, IdempotencyKey};
use joulemux_protocol::{JobError, JobRequest};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) fn tensor(dtype: &str, shape: &[usize], data: Value) -> Value {
    json!({"dtype": dtype, "shape": shape, "data": data})
}

pub(crate) fn softmax() -> Value {
    json!({"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}})
}

pub(crate) fn gemm(a: &Value, b: &Value) -> Value {
    json!({"op": "gemm", "a": a, "b": b})
}

pub(crate) fn decode(fields: Value) -> Value {
    with(json!({"op": "decode", "model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 12}), fields)
}

pub(crate) fn with(mut job: Value, fields: Value) -> Value {
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

pub(crate) fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    let length = (header.len() as u32).to_le_bytes();
    let length = if version == 1 { &length[..2] } else { &length[..] };
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat()
}

pub(crate) fn new_job(caller: &str, body: &Value) -> Job {
    seeded_job(caller, body, random_seed().unwrap())
}

pub(crate) fn seeded_job(caller: &str, body: &Value, seed: u64) -> Job {
    Job::new(caller, JobRequest::parse(body.to_string().as_bytes(), seed).unwrap()).unwrap()
}

pub(crate) fn key_for(key: &str, body: &Value) -> IdempotencyKey {
    IdempotencyKey::new(key.as_bytes(), "/v1/jobs", body.to_string().as_bytes()).unwrap()
}

#[track_caller]
pub(crate) fn parsed<T: Serialize>(answer: Result<Answer<T>, JobError>) -> Value {
    serde_json::from_slice(answer.unwrap().into_json().as_ref()).unwrap()
}

pub(crate) fn id_of(job: &Value) -> &str {
    job["id"].as_str().unwrap()
}
