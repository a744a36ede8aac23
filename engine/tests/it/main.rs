//! Requests and tensors through an engine on the reference fabric. The binary's tests cover the rest.

mod batching;
mod desk;
mod jobs;
mod npy;

use std::fs;
use std::path::{Path, PathBuf};

use joulemux_engine::{Config, Engine, JobError, Request};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tempfile::TempDir;

struct Rig {
    engine: Engine,
    folder: TempDir,
}

impl Rig {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let engine = Engine::start(config(folder.path())).unwrap();
        engine.load_models(&|_| ()).unwrap();
        Self { engine, folder }
    }

    fn run(&self, job: Value) -> Result<Value, JobError> {
        let response = self.engine.run(Request::parse(job.to_string().as_bytes())?)?;
        Ok(serde_json::from_str(&serde_json::to_string(&response).unwrap()).unwrap())
    }
}

fn config(folder: &Path) -> Config {
    let (fabric, models) = (Some("reference".into()), vec!["synthetic:tiny".into()]);
    Config { fabric, models, sysfs: folder.into(), ..Config::new(folder) }
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

fn with(mut job: Value, fields: Value) -> Value {
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

fn decode(fields: Value) -> Value {
    with(json!({"op": "decode", "model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 12}), fields)
}

fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    let length = (header.len() as u32).to_le_bytes();
    [b"\x93NUMPY", &[version, 0][..], &length[..if version == 1 { 2 } else { 4 }], header.as_bytes(), data].concat()
}

/// At any depth.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}
