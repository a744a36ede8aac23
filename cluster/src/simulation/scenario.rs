//! One run: three nodes and their callers through a spell of faults, and then until all is quiet.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use joulemux_engine::TokenSink;
use joulemux_jobs::{IdempotencyKey, JobMode};
use joulemux_protocol::JobState;
use serde_json::json;

use super::broker::{Broker, Defect, FaultRates, MemoryTransport};
use super::clock::{Process, Scheduler};
use super::history::{History, Violation};
use super::machine::SimulatedMachine;
use super::service::{SimulatedService, TOKEN_COUNT};
use crate::clock::Clock;
use crate::context::NodeContext;
use crate::network::Network;
use crate::node::Node;

const NODES: [&str; 3] = ["a", "b", "c"];
const KEYS: [&str; 2] = ["first", "second"];
/// Long enough for a node to be missed, for its jobs to be adopted, and for it to come back.
const FAULTY_PERIOD: Duration = Duration::from_secs(25);
/// For every job to end, once the faults have stopped.
const QUIET_TIMEOUT: Duration = Duration::from_secs(120);

enum Fault {
    Kill,
    Stop,
    Stall,
    Partition,
    BrokerRestart,
}

/// Each as often as it is to strike.
const FAULTS: [Fault; 7] =
    [Fault::Kill, Fault::Kill, Fault::Stop, Fault::Stall, Fault::Partition, Fault::Partition, Fault::BrokerRestart];

/// Runs the scenario that the seed picks.
pub(super) fn simulate(seed: u64, defect: Option<Defect>) -> History {
    let scheduler = Scheduler::new(seed);
    let history = Arc::default();
    let machines = NODES.map(|name| SimulatedMachine::new(name, &history));
    let broker = Broker::new(&scheduler, defect);
    Arc::clone(&scheduler).run(move |main| {
        let servers = Mutex::new(NODES.map(|_| None));
        Arc::new(Scenario { scheduler, main, broker, machines, servers, history }).play()
    })
}

struct Scenario {
    scheduler: Arc<Scheduler>,
    /// That of the callers and the faults, which never dies.
    main: Arc<Process>,
    broker: Arc<Broker>,
    machines: [Arc<SimulatedMachine>; NODES.len()],
    /// The latest process of each machine.
    servers: Mutex<[Option<Server>; NODES.len()]>,
    history: Arc<Mutex<History>>,
}

#[derive(Clone)]
struct Server {
    node: Arc<Node>,
    service: Arc<SimulatedService>,
}

impl Scenario {
    fn play(self: Arc<Self>) -> History {
        for index in 0..NODES.len() {
            self.start(index);
        }
        self.main.sleep(Duration::from_secs(2));
        self.broker.lock().rates = FaultRates {
            lost_percent: *self.scheduler.pick(&[0, 10, 40]),
            repeated_percent: *self.scheduler.pick(&[0, 10]),
            late_percent: *self.scheduler.pick(&[0, 5, 20]),
            failed_percent: *self.scheduler.pick(&[0, 5, 15]),
        };
        while self.scheduler.time() < FAULTY_PERIOD {
            self.take_random_step();
            self.main.sleep(self.scheduler.random_duration(0..1500));
        }
        self.broker.lock().rates = FaultRates::default();
        self.wait_until_quiet();

        let mut history = self.history().clone();
        history.check(&self.broker.lock());
        history
    }

    fn take_random_step(self: &Arc<Self>) {
        let index = *self.scheduler.pick(&[0, 1, 2]);
        if self.scheduler.chance(12) {
            self.inject_fault(index);
        } else if self.scheduler.chance(20) {
            self.submit(index, None);
        } else if self.scheduler.chance(20) {
            // Often two callers race for the key.
            let key = *self.scheduler.pick(&KEYS);
            self.submit(index, Some(key));
            if self.scheduler.chance(50) {
                self.submit((index + 1) % NODES.len(), Some(key));
            }
        } else {
            let job_ids = self.known_jobs();
            if !job_ids.is_empty() {
                self.poll(index, self.scheduler.pick(&job_ids).clone());
            }
        }
    }

    fn inject_fault(self: &Arc<Self>, index: usize) {
        let Some(Server { node, service }) = self.running_server(index) else { return };
        let name = NODES[index];
        let duration = self.scheduler.random_duration(100..14_000);
        match self.scheduler.pick(&FAULTS) {
            Fault::Kill => {
                self.note(format!("{name} is killed for {duration:.1?}"));
                self.kill(index, &service.process, duration);
            }
            Fault::Stop => {
                self.note(format!("{name} is stopped for {duration:.1?}"));
                let scenario = Arc::clone(self);
                Arc::clone(&service.process).run_after(Duration::ZERO, move || {
                    node.drain(Duration::from_secs(1));
                    service.interrupt();
                    service.process.sleep(Duration::from_secs(3));
                    // What is left expires.
                    let _ = node.remove_leftovers();
                    scenario.broker.leave(name);
                    scenario.kill(index, &service.process, duration);
                });
            }
            Fault::Stall => {
                self.note(format!("{name} stalls for {duration:.1?}"));
                service.process.stall(duration);
            }
            Fault::Partition => {
                self.note(format!("{name} is cut off for {duration:.1?}"));
                self.broker.partition(name, duration);
            }
            Fault::BrokerRestart => {
                self.note(format!("the broker is down for {:.1?}", duration / 4));
                self.broker.restart(duration / 4);
            }
        }
    }

    fn kill(self: &Arc<Self>, index: usize, process: &Process, downtime: Duration) {
        process.kill();
        let scenario = Arc::clone(self);
        self.main.run_after(downtime, move || scenario.start(index));
    }

    fn start(&self, index: usize) {
        let machine = &self.machines[index];
        let process = self.scheduler.new_process();
        let transport = MemoryTransport {
            broker: Arc::clone(&self.broker),
            node: machine.name.into(),
            process: Arc::clone(&process),
        };
        let started_us = self.scheduler.time().as_micros() as u64;
        let network = Network::new(machine.name, started_us, process.clone(), Arc::new(transport));
        let context = NodeContext::new(network, machine.clone());
        let service = SimulatedService::open(&process, &self.scheduler, machine, &context, &self.history);
        let node = Node::start(context, service.clone()).unwrap();
        self.servers.lock().unwrap()[index] = Some(Server { node: Arc::clone(&node), service });

        let broker = Arc::clone(&self.broker);
        Arc::clone(&process)
            .run_after(self.scheduler.random_duration(0..200), move || broker.stay_joined(&node, &process));
    }

    fn running_server(&self, index: usize) -> Option<Server> {
        self.servers.lock().unwrap()[index].clone().filter(|server| !server.service.process.is_dead())
    }

    /// Sends a request to a node. If that is dead, or dies, the caller gets no answer.
    fn call(self: &Arc<Self>, index: usize, request: impl FnOnce(&Self, &SimulatedService) + Send + 'static) {
        let Some(Server { service, .. }) = self.running_server(index) else { return };
        let scenario = Arc::clone(self);
        Arc::clone(&service.process).run_after(Duration::ZERO, move || request(&scenario, &service));
    }

    fn submit(self: &Arc<Self>, index: usize, key_name: Option<&'static str>) {
        let mode = *self.scheduler.pick(&[JobMode::Synchronous, JobMode::Queued]);
        let mut body = json!({"op": "decode", "model": "model", "prompt": "Hello", "max_slowdown": 0});
        // A key's requests must be the same.
        if key_name.is_none() && self.scheduler.chance(25) {
            body["fabric"] = json!(format!("{}/cpu", self.scheduler.pick(&NODES)));
        }
        let json = body.to_string().into_bytes();
        let key = key_name.map(|name| IdempotencyKey::new(name.as_bytes(), "/v1/jobs", &json).unwrap());
        let id = format!("{:x}", self.history().events.len());
        self.note(format!("{} gets the {mode:?} job {id}, with the key {key_name:?}", NODES[index]));

        self.call(index, move |scenario, service| {
            let tokens = Arc::new(Mutex::new(Vec::new()));
            let streamed = Arc::clone(&tokens);
            let sink = TokenSink::new(move |event| streamed.lock().unwrap().push(event.token));
            let state = match service.submit(&id, &json, key, mode, Some(sink)) {
                Ok(state) => state,
                Err(error) => return scenario.note(format!("the request {id} gets {}: {error}", error.code)),
            };
            scenario.record_answer(index, &state, key_name);
            let tokens = tokens.lock().unwrap().clone();
            match state {
                JobState::Summary(summary) if summary.id == id => {
                    scenario.history().queued_jobs.insert(id);
                }
                JobState::Response(response) if response.id == id && !tokens.iter().copied().eq(0..TOKEN_COUNT) => {
                    scenario.history().violations.push(Violation::WrongStream { job_id: id, tokens });
                }
                _ => {}
            }
        });
    }

    fn poll(self: &Arc<Self>, index: usize, job_id: String) {
        self.call(index, move |scenario, service| {
            if let Ok(state) = service.poll(&job_id) {
                scenario.record_answer(index, &state, None);
            }
        });
    }

    fn known_jobs(&self) -> Vec<String> {
        let history = self.history();
        history
            .queued_jobs
            .iter()
            .chain(history.answers.keys().filter(|&id| !history.queued_jobs.contains(id)))
            .cloned()
            .collect()
    }

    /// Waits until every node is back and idle, and then asks each about every queued job.
    fn wait_until_quiet(self: &Arc<Self>) {
        let deadline = self.scheduler.time() + QUIET_TIMEOUT;
        let mut unended: Vec<String> = Vec::new();
        loop {
            self.main.sleep(Duration::from_secs(1));
            let is_late = self.scheduler.time() > deadline;
            if !self.is_quiet() && !is_late {
                continue;
            }
            unended.clear();
            let job_ids = self.history().queued_jobs.clone();
            for job_id in job_ids {
                if !self.has_ended_everywhere(&job_id) {
                    unended.push(job_id);
                }
            }
            if unended.is_empty() || is_late {
                break;
            }
        }
        self.history().violations.extend(unended.into_iter().map(|job_id| Violation::NeverEnded { job_id }));
    }

    fn is_quiet(&self) -> bool {
        (0..NODES.len()).all(|index| {
            self.broker.is_connected(NODES[index])
                && self.running_server(index).is_some_and(|server| server.service.is_idle())
        })
    }

    fn has_ended_everywhere(&self, job_id: &str) -> bool {
        (0..NODES.len()).all(|index| {
            let Some(Ok(state)) = self.running_server(index).map(|server| server.service.poll(job_id)) else {
                return false;
            };
            self.record_answer(index, &state, None);
            state.status().is_final()
        })
    }

    fn record_answer(&self, index: usize, state: &JobState, key: Option<&str>) {
        let name = NODES[index];
        self.note(match state {
            JobState::Response(response) => {
                format!("{name} answers the job {} with execution {}", response.id, History::execution_of(response))
            }
            JobState::Summary(summary) => format!("{name} says that the job {} is {:?}", summary.id, summary.status),
            _ => unreachable!("a simulated job has a response or a summary"),
        });
        self.history().record_answer(state, key);
    }

    fn note(&self, event: String) {
        self.history().events.push((self.scheduler.time(), event));
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }
}
