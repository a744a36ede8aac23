//! Runs the binary in a scratch folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_testing::need;
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::Agent;

use crate::machine_lock::MachineLock;

/// Only a hung test waits this long.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) fn need_simulator() -> bool {
    need("cuda", std::env::var_os("CUDASIM_PTXAS").is_some())
}

pub(crate) fn need_program(name: &str, program: &str, argument: &str) -> bool {
    need(name, Command::new(program).arg(argument).output().is_ok_and(|output| output.status.success()))
}

pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    while started.elapsed() < TIMEOUT {
        if let Some(value) = attempt() {
            return value;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    panic!("gave up waiting for {what}");
}

/// Waits until a condition holds.
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// A scratch folder that holds a data folder and an empty sysfs.
pub(crate) struct Machine {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
    _lock: MachineLock,
}

impl Machine {
    /// With whatever drivers the tests were given.
    pub(crate) fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), variables: Vec::new(), _lock: MachineLock::shared() }
    }

    /// Without Vulkan, and with no other test running, since their load would be on its counters.
    pub(crate) fn quiet() -> Self {
        Self { folder: TempDir::new().unwrap(), variables: Vec::new(), _lock: MachineLock::exclusive() }
            .without_vulkan()
    }

    pub(crate) fn without_drivers() -> Self {
        Self::new().without_vulkan().with("LD_LIBRARY_PATH", "").with("CUDA_VISIBLE_DEVICES", "-1")
    }

    pub(crate) fn without_vulkan(self) -> Self {
        self.with("VK_DRIVER_FILES", "/no/driver.json").with("VK_ICD_FILENAMES", "/no/driver.json")
    }

    pub(crate) fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_joulemux"));
        command.current_dir(self.folder.path()).args(arguments.split(' ')).stdin(Stdio::null());
        command
            .env("JOULEMUX_STATE", "state")
            .env("JOULEMUX_DATA", "data")
            .env("JOULEMUX_SYSFS", "sys")
            .envs(self.variables.iter().cloned());
        command
    }

    /// Runs a command that must exit with `code`, and returns its stdout and stderr.
    #[track_caller]
    pub(crate) fn expect(&self, code: i32, arguments: &str) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(
            status.code() == Some(code) && !stderr.contains("panicked"),
            "{arguments}: {status}\n{stdout}\n{stderr}"
        );
        (stdout, stderr)
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.expect(0, &format!("{arguments} --json")).0).unwrap()
    }

    /// Starts a service, and waits until it is ready.
    pub(crate) fn serve(&self, arguments: &str) -> Service {
        let log = self.path("serve.log");
        let mut command = self.command(format!("serve --listen 127.0.0.1:0 {arguments}").trim());
        let child = command.stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let mut service = Service { child, url: String::new(), log, agent };
        service.url = eventually("the service", || {
            assert!(service.child.try_wait().unwrap().is_none(), "{}", service.log());
            let log = service.log();
            let url = log.lines().find_map(|line| line.strip_prefix("listening on "))?;
            log.contains("ready; try").then(|| url.into())
        });
        service
    }

    /// Writes an int8 `.npy` file of two rows.
    pub(crate) fn write_matrix(&self, name: &str, values: &[u8]) {
        let header = format!("{{'descr': '|i1', 'fortran_order': False, 'shape': (2, {}), }}\n", values.len() / 2);
        fs::write(
            self.path(name),
            [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), values].concat(),
        )
        .unwrap();
    }
}

/// A small disk, until this is dropped.
pub(crate) struct Mounted(PathBuf);

impl Mounted {
    pub(crate) fn tmpfs(folder: &Path, size: &str) -> Option<Self> {
        fs::create_dir(folder).unwrap();
        let mount =
            Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"]).arg(folder).output();
        if !need("mount", mount.is_ok_and(|output| output.status.success())) {
            return None;
        }
        Some(Self(folder.into()))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

pub(crate) struct Service {
    pub(crate) child: Child,
    pub(crate) url: String,
    pub(crate) agent: Agent,
    log: PathBuf,
}

impl Service {
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Sends a signal, named as `kill` takes it.
    pub(crate) fn signal(&self, name: &str) {
        assert!(Command::new("kill").args([name, &self.child.id().to_string()]).status().unwrap().success());
    }

    /// Ends the service as an operator would.
    pub(crate) fn stop(mut self) {
        self.signal("-TERM");
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
    }

    pub(crate) fn get(&self, path: &str) -> (u16, Vec<u8>) {
        let mut response = self.agent.get(format!("{}{path}", self.url)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_vec().unwrap())
    }

    pub(crate) fn get_json(&self, path: &str) -> Value {
        serde_json::from_slice(&self.get(path).1).unwrap()
    }

    pub(crate) fn post(&self, path: &str, body: &[u8]) -> (u16, Value) {
        let mut response = self.agent.post(format!("{}{path}", self.url)).send(body).unwrap();
        (response.status().as_u16(), serde_json::from_slice(&response.body_mut().read_to_vec().unwrap()).unwrap())
    }

    /// Runs a job that must succeed.
    #[track_caller]
    pub(crate) fn job(&self, job: &Value) -> Value {
        let (status, response) = self.post("/v1/jobs", job.to_string().as_bytes());
        assert_eq!(status, 200, "{response}");
        response
    }

    /// Waits until the fabric with this id has been given work.
    pub(crate) fn wait_until_busy(&self, id: &str) {
        wait_until("work on the fabric", || {
            let loads = self.get_json("/v1/statistics")["fabrics"].take();
            loads.as_array().unwrap().iter().any(|load| load["fabric"] == id && load["queue_depth"] != 0)
        });
    }

    /// The first fabric of a kind, as `/v1/fabrics` lists it.
    pub(crate) fn fabric(&self, kind: &str) -> Value {
        self.get_json("/v1/fabrics")["fabrics"]
            .as_array()
            .unwrap()
            .iter()
            .find(|fabric| fabric["kind"] == kind)
            .unwrap()
            .clone()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn with(job: &Value, fields: Value) -> Value {
    let mut job = job.clone();
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

pub(crate) fn tensor(dtype: &str, rows: usize, cols: usize) -> Value {
    let data: Vec<i64> = (0..rows * cols).map(|i| (i as i64 * 7919) % 256 - 128).collect();
    let data = if dtype == "int8" { json!(data) } else { data.iter().map(|&value| value as f64 / 37.0).collect() };
    json!({"dtype": dtype, "shape": [rows, cols], "data": data})
}

pub(crate) fn gemm(dtype: &str, m: usize, k: usize, n: usize) -> Value {
    json!({"op": "gemm", "a": tensor(dtype, m, k), "b": tensor(dtype, k, n)})
}

pub(crate) fn decode(max_tokens: u32) -> Value {
    json!({"op": "decode", "model": "synthetic:tiny", "prompt": "Hello, world", "max_tokens": max_tokens, "temperature": 0.9, "seed": 7})
}

/// The signed statement of a bundle, unchecked.
pub(crate) fn statement(bundle: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(bundle["dsseEnvelope"]["payload"].as_str().unwrap()).unwrap()).unwrap()
}
