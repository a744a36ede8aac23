//! Several nodes and a real NATS server, on loopback.

mod access;
mod failures;
mod jobs;
mod keys;
mod privacy;
mod routing;
mod witnesses;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;

use joulemux_testing::need;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::submit;
use crate::support::{Machine, Service, decode, eventually, wait_until, with};

const MODEL: &str = "--model synthetic:tiny";

struct Nats {
    program: String,
    folder: TempDir,
    flags: String,
    port: i32,
    child: Option<Child>,
}

impl Nats {
    /// `None` if the test is to be skipped. Debian puts the server where only root looks.
    fn start(flags: &str) -> Option<Self> {
        let candidates = ["nats-server", "/usr/sbin/nats-server"];
        let program = candidates.into_iter().find(|program| Command::new(program).arg("-v").output().is_ok());
        need("nats", program.is_some());
        Some(Self::run(program?, flags))
    }

    /// Three servers as one cluster. They must be 2.11 or later, whose errors differ from those of older ones.
    fn start_three() -> Option<[Self; 3]> {
        let program = std::env::var("JOULEMUX_TEST_CURRENT_NATS").ok();
        need("current-nats", program.is_some());
        let program = program?;
        // Each must know the others' ports before it starts. On this address, no other program takes one meanwhile.
        let reserved = [(); 3].map(|()| TcpListener::bind("127.0.0.2:0").unwrap());
        let routes = reserved.map(|listener| format!("nats://{}", listener.local_addr().unwrap()));
        Some(std::array::from_fn(|index| {
            let name = name_of(index);
            let own = &routes[index];
            let all = routes.join(",");
            Self::run(&program, &format!("-js --name {name} --cluster_name test --cluster {own} --routes {all}"))
        }))
    }

    fn run(program: &str, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut nats = Self { program: program.into(), folder, flags: flags.into(), port: -1, child: None };
        nats.resume();
        nats
    }

    /// On the same port and the same store as before.
    fn resume(&mut self) {
        let log = self.folder.path().join("nats.log");
        let port = self.port.to_string();
        let mut command = Command::new(&self.program);
        command
            .args(["-a", "127.0.0.1", "-p", &port, "-sd"])
            .arg(self.folder.path())
            .args(self.flags.split_whitespace());
        self.child = Some(command.stdin(Stdio::null()).stderr(File::create(&log).unwrap()).spawn().unwrap());
        self.port = eventually("the NATS server", || {
            let text = fs::read_to_string(&log).unwrap();
            assert!(self.child.as_mut().unwrap().try_wait().unwrap().is_none(), "{text}");
            if !text.contains("Server is ready") {
                return None;
            }
            text.split_once("client connections on 127.0.0.1:")?.1.lines().next()?.parse().ok()
        });
    }

    fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Calls the JetStream API.
    fn ask(&self, subject: &str, body: &str) -> Value {
        let mut socket = TcpStream::connect(format!("127.0.0.1:{}", self.port)).unwrap();
        write!(socket, "CONNECT {{}}\r\nSUB answer 1\r\nPUB $JS.API.{subject} answer {}\r\n{body}\r\n", body.len())
            .unwrap();
        let answer = BufReader::new(socket).lines().map(Result::unwrap).find(|line| line.starts_with('{')).unwrap();
        serde_json::from_str(&answer).unwrap()
    }

    /// Has a stream refuse every message, as it does while it has no leader.
    fn refuse_writes(&self, stream: &str) {
        self.set_max_message_bytes(stream, 1);
    }

    fn accept_writes(&self, stream: &str) {
        self.set_max_message_bytes(stream, -1);
    }

    fn set_max_message_bytes(&self, stream: &str, max_bytes: i32) {
        let mut config = self.ask(&format!("STREAM.INFO.{stream}"), "")["config"].take();
        config["max_msg_size"] = json!(max_bytes);
        let answer = self.ask(&format!("STREAM.UPDATE.{stream}"), &config.to_string());
        assert_eq!(answer["config"], config, "{answer}");
    }

    /// Starts a node, which may not have joined yet.
    fn node(&self, machine: &Machine, name: &str, flags: &str) -> Service {
        machine.serve(&format!("--nats nats://127.0.0.1:{} --node {name} --no-idle-calibration {flags}", self.port))
    }

    /// Starts the nodes a, b and so on, and waits until each may send work to every other.
    fn nodes<const N: usize>(&self, machines: &[Machine; N], flags: [&str; N]) -> [Service; N] {
        let services = thread::scope(|scope| {
            let threads: [_; N] = std::array::from_fn(|index| {
                scope.spawn(move || self.node(&machines[index], name_of(index), flags[index]))
            });
            threads.map(|thread| thread.join().unwrap())
        });
        wait_for_each_other(&services);
        services
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        self.kill();
    }
}

fn name_of(index: usize) -> &'static str {
    ["a", "b", "c"][index]
}

fn machines<const N: usize>() -> [Machine; N] {
    std::array::from_fn(|_| Machine::without_drivers())
}

fn wait_for_each_other(services: &[Service]) {
    for (index, service) in services.iter().enumerate() {
        for other in (0..services.len()).filter(|&other| other != index) {
            wait_for_status(service, &format!("{}/cpu", name_of(other)), "admitted");
        }
    }
}

fn wait_for_status(service: &Service, id: &str, status: &str) -> Value {
    eventually(&format!("{id} to be {status}"), || {
        let fabrics = service.get_json("/v1/fabrics")["fabrics"].take();
        fabrics.as_array().unwrap().iter().find(|fabric| fabric["id"] == id && fabric["status"] == status).cloned()
    })
}

/// Only then does a node conclude anything from another's absence.
fn wait_until_settled(service: &Service) {
    let job = with(&decode(1), json!({"model": "x"}));
    wait_until("the node to settle", || submit(service, &[], &job).status == 404);
}

fn on(fabric: &str, job: &Value) -> Value {
    with(job, json!({"fabric": fabric}))
}

/// Takes a thousand times as long as a signal does.
fn long_generation() -> Value {
    with(&decode(2000), json!({"ignore_eos": true}))
}

/// Audits the logs of these machines together, with the keys that the first one exports.
fn audit(machines: &[&Machine], code: i32) -> Value {
    let mut exports = Vec::new();
    for machine in machines {
        machine.expect(0, "log export export");
        exports.push(machine.path("export").display().to_string());
    }
    machines[0].expect(0, "keys export trust");
    let (report, _) =
        machines[0].expect(code, &format!("audit {} --trust trust --allow-behind --json", exports.join(" ")));
    serde_json::from_str(&report).unwrap()
}

/// Verifies a response on a machine that has met its node.
#[track_caller]
fn verify(machine: &Machine, response: &Value) -> Value {
    fs::write(machine.path("response.json"), response.to_string()).unwrap();
    machine.expect(0, "keys export trust");
    machine.json("verify response.json --trust trust")["predicate"].take()
}
