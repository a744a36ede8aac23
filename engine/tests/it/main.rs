//! Jobs through an engine, on real host fabrics and on cards that fail as a test says.

mod batching;
mod faults;
mod jobs;
mod models;
mod routing;
mod scripted;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use joulemux_engine::{Config, Engine, Job, random_seed};
use joulemux_protocol::{JobError, JobRequest, JobResponse};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::scripted::{CallCost, Script, ScriptedFabrics};

/// An engine in a folder of its own, with `synthetic:tiny` loaded and no energy counter.
struct TestEngine {
    engine: Engine,
    config: Config,
    _folder: TempDir,
}

impl TestEngine {
    fn with_config(change: impl FnOnce(&mut Config)) -> Self {
        let folder = TempDir::new().unwrap();
        let mut config = Config::new(folder.path());
        config.sysfs = folder.path().into();
        config.models = vec!["synthetic:tiny".into()];
        // Only the quick sizes are timed, and nothing runs in the background.
        config.calibrate_when_idle = true;
        config.cross_check_ppm = 0;
        change(&mut config);
        Self { engine: start(&config), config, _folder: folder }
    }

    fn on(fabric: &str) -> Self {
        Self::with_config(|config| config.fabric = Some(fabric.into()))
    }

    /// With `cpu`, `reference`, and this many cards that follow the script.
    fn with_cards(cards: usize, change: impl FnOnce(&mut Config)) -> (Self, Arc<Script>) {
        Self::with_card_costs(vec![CallCost::default(); cards], change)
    }

    fn with_card_costs(cards: Vec<CallCost>, change: impl FnOnce(&mut Config)) -> (Self, Arc<Script>) {
        let script = Arc::new(Script::default());
        let engine = Self::with_config(|config| {
            config.fabric_source = Arc::new(ScriptedFabrics { cards, script: Arc::clone(&script) });
            change(config);
        });
        (engine, script)
    }

    fn restart(self) -> Self {
        drop(self.engine);
        Self { engine: start(&self.config), ..self }
    }

    fn run(&self, body: &Value) -> Result<JobResponse, JobError> {
        self.engine.run(job("", body)?)
    }

    fn output(&self, body: &Value) -> Value {
        json!(self.run(body).unwrap().output)
    }

    /// Returns once this many jobs have been sent to fabrics, and have not ended.
    fn wait_for_queued(&self, jobs: u64) {
        while self.engine.statistics().fabrics.iter().map(|fabric| fabric.queue_depth).sum::<u64>() < jobs {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn start(config: &Config) -> Engine {
    let engine = Engine::start(config.clone()).unwrap();
    engine.load_models(&|_| ()).unwrap();
    engine.wait_for_fabrics();
    engine
}

fn job(caller: &str, body: &Value) -> Result<Job, JobError> {
    Job::new(caller, JobRequest::parse(body.to_string().as_bytes(), random_seed()?)?)
}

fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn decode(fields: Value) -> Value {
    with(&json!({"op": "decode", "model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 12}), fields)
}
