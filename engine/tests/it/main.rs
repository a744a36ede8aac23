//! Requests and tensors through an engine on the reference fabric. The binary's tests cover the rest.

mod batching;
mod jobs;
mod npy;

use joulemux_engine::{Config, Engine, JobError, Request};
use serde_json::Value;
use tempfile::TempDir;

struct Rig {
    engine: Engine,
    folder: TempDir,
}

impl Rig {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let (fabric, models) = (Some("reference".into()), vec!["synthetic:tiny".into()]);
        let engine =
            Engine::start(Config { fabric, models, sysfs: folder.path().into(), ..Config::new(folder.path()) })
                .unwrap();
        engine.load_models(&|_| ()).unwrap();
        Self { engine, folder }
    }

    fn run(&self, job: Value) -> Result<Value, JobError> {
        let response = self.engine.run(Request::parse(job.to_string().as_bytes())?)?;
        Ok(serde_json::from_str(&serde_json::to_string(&response).unwrap()).unwrap())
    }
}
