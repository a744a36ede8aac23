//! The desk, with its fabric held still and its files put in the states that a crash leaves.

mod damage;
mod keys;
mod queue;
mod storage;

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use joulemux_engine::{Answer, Desk, Engine, IdempotencyKey, JobError, Limits, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{config, decode, npy};

/// Only a hung test waits this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// Makes each job one that a crash kept from getting its receipt. The checksum would show the new id.
const UNLOG: &str = "UPDATE jobs SET ended_us = NULL, id = 'unlogged', order_checksum = NULL";

struct Office {
    desk: Desk,
    limits: Limits,
    folder: TempDir,
}

impl Office {
    fn new(set_limits: impl FnOnce(&mut Limits)) -> Self {
        let mut limits = Limits::default();
        set_limits(&mut limits);
        Self::open(TempDir::new().unwrap(), limits).loaded()
    }

    /// The model is not loaded yet, so queued generations wait.
    fn open(folder: TempDir, limits: Limits) -> Self {
        let mut config = config(folder.path());
        config.limits = limits.clone();
        Self { desk: Desk::open(Arc::new(Engine::start(config).unwrap())).unwrap(), limits, folder }
    }

    fn loaded(self) -> Self {
        self.desk.engine().load_models(&|_| ()).unwrap();
        self
    }

    /// Starts again, after `sql` has changed the job database.
    fn restart(self, sql: &str) -> Self {
        let Self { desk, limits, folder } = self;
        drop(desk);
        rusqlite::Connection::open(folder.path().join("jobs.db"))
            .unwrap()
            .execute_batch(&format!("PRAGMA secure_delete = ON; {sql}"))
            .unwrap();
        Self::open(folder, limits)
    }

    fn run(&self, caller: &str, job: &Value, key: Option<&str>) -> Result<Answer, JobError> {
        self.desk.run(request(caller, job), key.map(|key| key_for(key, job)))
    }

    fn enqueue(&self, caller: &str, job: &Value, key: Option<&str>) -> Result<String, JobError> {
        let key = key.map(|key| key_for(key, job));
        Ok(self.desk.enqueue(request(caller, job), job.to_string().as_bytes(), key)?.id().into())
    }

    fn job(&self, caller: &str, id: &str) -> Value {
        parsed(self.desk.job(caller, id))
    }

    fn ended(&self, caller: &str, id: &str) -> Value {
        eventually(|| self.desk.job(caller, id).unwrap().is_final());
        self.job(caller, id)
    }

    fn has_receipt(&self, id: &str) -> bool {
        self.desk.engine().log().bundle(id).unwrap().is_some()
    }

    /// Stores an int8 matrix of one value, and returns it as an operand.
    fn upload(&self, caller: &str, [rows, cols]: [usize; 2], value: u8) -> Result<Value, JobError> {
        let file = npy(1, "'|i1'", "False", &format!("({rows}, {cols})"), &vec![value; rows * cols]);
        Ok(json!({"ref": json!(self.desk.engine().upload_tensor(caller, &file)?)["ref"]}))
    }

    /// Queues a job of ann's several times, and drains the desk before any ends. The lane must hold one job.
    fn stop_with_unfinished<const N: usize>(&self, job: &Value) -> [String; N] {
        thread::scope(|scope| {
            self.while_stalled(|| {
                let ids = [(); N].map(|()| self.enqueue("ann", job, None).unwrap());
                let witness = request("bob", &softmax());
                let cancel = witness.cancel_handle();
                scope.spawn(|| self.desk.run(witness, None));
                eventually(|| self.desk.load().running == 2);
                scope.spawn(|| self.desk.drain(Duration::ZERO));
                eventually(|| cancel.is_cancelled());
                ids
            })
        })
    }

    /// No job ends during `work`, because the only fabric is stuck in another's listener.
    fn while_stalled<T>(&self, work: impl FnOnce() -> T) -> T {
        let ((stuck, is_stuck), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let released = Mutex::new(released);
        let blocker =
            request("blocker", &decode(json!({"max_tokens": 3, "ignore_eos": true}))).with_listener(move |_| {
                _ = stuck.send(());
                _ = released.lock().unwrap().recv();
            });
        thread::scope(|scope| {
            scope.spawn(|| self.desk.engine().run(blocker));
            let _release = release;
            is_stuck.recv().unwrap();
            work()
        })
    }
}

fn request(caller: &str, job: &Value) -> Request {
    Request::parse(job.to_string().as_bytes()).unwrap().with_caller(caller.into())
}

fn key_for(key: &str, job: &Value) -> IdempotencyKey {
    IdempotencyKey::new(key.as_bytes(), "/v1/jobs", job.to_string().as_bytes()).unwrap()
}

#[track_caller]
fn parsed(answer: Result<Answer, JobError>) -> Value {
    serde_json::from_slice(answer.unwrap().as_ref()).unwrap()
}

fn id_of(job: &Value) -> &str {
    job["id"].as_str().unwrap()
}

fn softmax() -> Value {
    json!({"op": "softmax", "x": {"dtype": "float32", "shape": [2], "data": [3, 3]}})
}

fn gemm(a: &Value, b: &Value) -> Value {
    json!({"op": "gemm", "a": a, "b": b})
}

#[track_caller]
fn eventually(is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting");
        thread::sleep(Duration::from_millis(10));
    }
}
