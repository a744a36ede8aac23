//! A broker in memory, with the faults of a real one and of the network around it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::clock::{Process, Scheduler};
use crate::clock::Clock;
use crate::descriptor::Heartbeat;
use crate::node::Node;
use crate::transport::{
    ABSENT, Bucket, Delivery, HEARTBEAT_PERIOD, LazyContents, Recipient, SILENCE_TIMEOUT, Table, TableRow, Transport,
    TransportError, WorkItemId,
};

/// As on NATS.
const ACK_WAIT: Duration = Duration::from_secs(10);

/// How often each fault strikes.
#[derive(Clone, Copy, Default)]
pub(super) struct FaultRates {
    /// Of messages, work items and acknowledgements.
    pub(super) lost_percent: u32,
    /// Of messages and work items.
    pub(super) repeated_percent: u32,
    /// Of those, and of calls.
    pub(super) late_percent: u32,
    /// Of calls, both before and after they take effect.
    pub(super) failed_percent: u32,
}

/// A way in which a broker breaks its contract, to show that the checks would notice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Defect {
    /// A compare-and-set on this table always succeeds.
    IgnoresRevisions(Table),
}

/// A result that the broker has accepted.
pub(super) struct AcceptedResult {
    pub(super) value: Vec<u8>,
    /// How often the broker had restarted by then.
    pub(super) restarts: u32,
}

pub(super) struct Broker {
    scheduler: Arc<Scheduler>,
    defect: Option<Defect>,
    state: Mutex<BrokerState>,
}

#[derive(Default)]
pub(super) struct BrokerState {
    pub(super) rates: FaultRates,
    pub(super) accepted_results: Vec<AcceptedResult>,
    /// The ids of the jobs for which a call on the table of results has failed.
    pub(super) failed_result_calls: Vec<String>,
    restarts: u32,
    down_until: Duration,
    /// By node.
    partitioned_until: BTreeMap<String, Duration>,
    sessions: BTreeMap<String, Session>,
    heartbeats: BTreeMap<String, (Heartbeat, Duration)>,
    last_revision: u64,
    rows: BTreeMap<(Table, String), TableRow>,
    objects: BTreeMap<(Bucket, String), Vec<u8>>,
    /// By sequence number.
    work_items: BTreeMap<u64, QueuedItem>,
}

#[derive(Clone)]
struct Session {
    node: Weak<Node>,
    process: Arc<Process>,
}

struct QueuedItem {
    node: String,
    bytes: Vec<u8>,
    /// When it is delivered again, unless it has been acknowledged.
    due_at: Duration,
}

impl BrokerState {
    fn reaches(&self, node: &str, now: Duration) -> bool {
        now >= self.down_until && self.partitioned_until.get(node).is_none_or(|&until| now >= until)
    }

    fn write(&mut self, table: Table, key: &str, value: &[u8]) -> u64 {
        self.last_revision += 1;
        self.rows.insert((table, key.into()), TableRow { revision: self.last_revision, value: value.into() });
        self.last_revision
    }

    /// Those that can be reached.
    fn sessions(&self, to: Recipient<'_>, now: Duration) -> Vec<Session> {
        let mut sessions = Vec::new();
        for (name, session) in &self.sessions {
            if self.reaches(name, now) && !matches!(to, Recipient::Node(node) if node != name) {
                sessions.push(session.clone());
            }
        }
        sessions
    }
}

impl Broker {
    pub(super) fn new(scheduler: &Arc<Scheduler>, defect: Option<Defect>) -> Arc<Self> {
        Arc::new(Self { scheduler: Arc::clone(scheduler), defect, state: Mutex::default() })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, BrokerState> {
        self.state.lock().unwrap()
    }

    pub(super) fn is_connected(&self, node: &str) -> bool {
        let state = self.lock();
        state.sessions.contains_key(node) && state.reaches(node, self.scheduler.time())
    }

    /// Silently drops all between a node and the broker.
    pub(super) fn partition(&self, node: &str, duration: Duration) {
        self.lock().partitioned_until.insert(node.into(), self.scheduler.time() + duration);
    }

    /// Closes every connection, and loses what NATS keeps in memory.
    pub(super) fn restart(&self, downtime: Duration) {
        let mut state = self.lock();
        state.restarts += 1;
        state.down_until = self.scheduler.time() + downtime;
        state.heartbeats.clear();
        state.work_items.clear();
        state.rows.retain(|(table, _), _| *table != Table::Results);
        state.objects.retain(|(bucket, _), _| *bucket != Bucket::Requests);
        for node in std::mem::take(&mut state.sessions).values().filter_map(|session| session.node.upgrade()) {
            node.on_disconnected(TransportError("the broker closed the connection".into()));
        }
    }

    /// What the NATS client does for a node, for as long as its process lives.
    pub(super) fn stay_joined(self: &Arc<Self>, node: &Arc<Node>, process: &Arc<Process>) {
        let name = node.name();
        loop {
            if self.lock().reaches(name, self.scheduler.time()) {
                self.run_session(node, process);
            }
            node.on_disconnected(TransportError("the broker cannot be reached".into()));
            process.sleep(self.scheduler.random_duration(100..1000));
        }
    }

    /// Returns once the broker has restarted, or the node's heartbeat has expired.
    fn run_session(self: &Arc<Self>, node: &Arc<Node>, process: &Arc<Process>) {
        let name = node.name();
        self.open_session(node, process);
        let mut expires_at = self.scheduler.time() + SILENCE_TIMEOUT;
        while self.lock().sessions.contains_key(name) && self.scheduler.time() < expires_at {
            if self.lock().reaches(name, self.scheduler.time()) {
                self.publish_heartbeat(node);
                expires_at = self.scheduler.time() + SILENCE_TIMEOUT;
                self.redeliver_work_items(name);
            }
            process.sleep(HEARTBEAT_PERIOD);
        }
        self.lock().sessions.remove(name);
    }

    pub(super) fn leave(&self, name: &str) {
        let now = self.scheduler.time();
        let mut state = self.lock();
        if state.sessions.remove(name).is_some() && state.reaches(name, now) {
            state.heartbeats.remove(name);
            for node in state.sessions(Recipient::All, now).iter().filter_map(|session| session.node.upgrade()) {
                node.on_departure(name);
            }
        }
    }

    fn open_session(&self, node: &Arc<Node>, process: &Arc<Process>) {
        let mut state = self.lock();
        for (name, (heartbeat, written_at)) in &state.heartbeats {
            if self.scheduler.time() - *written_at < SILENCE_TIMEOUT {
                node.on_heartbeat(name, heartbeat.clone());
            }
        }
        state.sessions.insert(node.name().into(), Session { node: Arc::downgrade(node), process: Arc::clone(process) });
    }

    fn publish_heartbeat(&self, node: &Node) {
        let now = self.scheduler.time();
        let heartbeat = node.heartbeat();
        let mut state = self.lock();
        for listener in state.sessions(Recipient::All, now).iter().filter_map(|session| session.node.upgrade()) {
            listener.on_heartbeat(node.name(), heartbeat.clone());
        }
        state.heartbeats.insert(node.name().into(), (heartbeat, now));
        node.on_heartbeat_sent(Duration::from_millis(1));
    }

    fn redeliver_work_items(self: &Arc<Self>, node: &str) {
        let now = self.scheduler.time();
        let state = self.lock();
        let due = state.work_items.iter().filter(|(_, item)| item.node == node && item.due_at <= now);
        let sequences: Vec<u64> = due.map(|(&sequence, _)| sequence).collect();
        drop(state);
        for sequence in sequences {
            self.deliver_work_item(sequence, Delivery::PossiblyStale);
        }
    }

    fn deliver_work_item(self: &Arc<Self>, sequence: u64, delivery: Delivery) {
        let now = self.scheduler.time();
        let mut state = self.lock();
        let rates = state.rates;
        let node = state.work_items[&sequence].node.clone();
        let Some(session) = state.sessions(Recipient::Node(&node), now).pop() else { return };
        let item = state.work_items.get_mut(&sequence).unwrap();
        item.due_at = now + ACK_WAIT;
        for delay in self.arrival_delays(rates) {
            let broker = Arc::clone(self);
            let node = session.node.clone();
            let bytes = item.bytes.clone();
            session.process.run_after(delay, move || {
                node.upgrade().unwrap().run_work_item(bytes, delivery);
                if !broker.scheduler.chance(rates.lost_percent) {
                    broker.lock().work_items.remove(&sequence);
                }
            });
        }
    }

    /// After what time each copy of something arrives, if any does.
    fn arrival_delays(&self, rates: FaultRates) -> Vec<Duration> {
        let mut delays = Vec::new();
        if !self.scheduler.chance(rates.lost_percent) {
            let range_ms = if self.scheduler.chance(rates.late_percent) { 0..9000 } else { 0..3 };
            delays.push(self.scheduler.random_duration(range_ms));
        }
        if self.scheduler.chance(rates.repeated_percent) {
            delays.push(self.scheduler.random_duration(0..9000));
        }
        delays
    }
}

/// One process's connection.
pub(super) struct MemoryTransport {
    pub(super) broker: Arc<Broker>,
    pub(super) node: String,
    pub(super) process: Arc<Process>,
}

impl MemoryTransport {
    fn call<T>(&self, effect: impl FnOnce(&mut BrokerState) -> T) -> Result<T, TransportError> {
        self.cross_network()?;
        let result = effect(&mut self.broker.lock());
        self.cross_network()?;
        Ok(result)
    }

    fn call_on_row<T>(
        &self,
        table: Table,
        key: &str,
        effect: impl FnOnce(&mut BrokerState) -> T,
    ) -> Result<T, TransportError> {
        let result = self.call(effect);
        if result.is_err() && table == Table::Results {
            self.broker.lock().failed_result_calls.push(key.into());
        }
        result
    }

    /// One way of a call.
    fn cross_network(&self) -> Result<(), TransportError> {
        let scheduler = &self.broker.scheduler;
        let rates = self.broker.lock().rates;
        let range_ms = if scheduler.chance(rates.late_percent) { 0..1500 } else { 0..3 };
        self.process.sleep(scheduler.random_duration(range_ms));
        if !self.broker.is_connected(&self.node) {
            self.process.sleep(scheduler.random_duration(0..2000));
            return Err(TransportError("the call timed out".into()));
        }
        if scheduler.chance(rates.failed_percent) {
            return Err(TransportError("the call failed".into()));
        }
        Ok(())
    }
}

impl Transport for MemoryTransport {
    fn send(&self, to: Recipient<'_>, message: Vec<u8>) {
        let now = self.broker.scheduler.time();
        let state = self.broker.lock();
        if !state.reaches(&self.node, now) {
            return;
        }
        for session in state.sessions(to, now) {
            for delay in self.broker.arrival_delays(state.rates) {
                let node = session.node.clone();
                let message = message.clone();
                session.process.run_after(delay, move || node.upgrade().unwrap().on_message(&message));
            }
        }
    }

    fn enqueue(&self, node: &str, item: Vec<u8>) -> Result<WorkItemId, TransportError> {
        self.cross_network()?;
        let mut state = self.broker.lock();
        state.last_revision += 1;
        let sequence = state.last_revision;
        state.work_items.insert(sequence, QueuedItem { node: node.into(), bytes: item, due_at: Duration::ZERO });
        drop(state);
        self.broker.deliver_work_item(sequence, Delivery::Fresh);
        self.cross_network()?;
        Ok(WorkItemId { sequence, sha256: [0; 32] })
    }

    fn withdraw(&self, id: &WorkItemId) -> Result<(), TransportError> {
        self.call(|state| {
            state.work_items.remove(&id.sequence);
        })
    }

    fn read(&self, table: Table, key: &str) -> Result<Option<TableRow>, TransportError> {
        self.call_on_row(table, key, |state| state.rows.get(&(table, key.into())).cloned())
    }

    fn rows(&self, table: Table) -> Result<Vec<TableRow>, TransportError> {
        self.call(|state| state.rows.iter().filter(|((of, _), _)| *of == table).map(|(_, row)| row.clone()).collect())
    }

    fn write(&self, table: Table, key: &str, value: &[u8]) -> Result<(), TransportError> {
        self.call(|state| {
            state.write(table, key, value);
        })
    }

    fn compare_and_set(
        &self,
        table: Table,
        key: &str,
        revision: u64,
        value: &[u8],
    ) -> Result<Option<u64>, TransportError> {
        self.call_on_row(table, key, |state| {
            let current = state.rows.get(&(table, key.into())).map_or(ABSENT, |row| row.revision);
            if current != revision && self.broker.defect != Some(Defect::IgnoresRevisions(table)) {
                return None;
            }
            if table == Table::Results {
                state.accepted_results.push(AcceptedResult { value: value.into(), restarts: state.restarts });
            }
            Some(state.write(table, key, value))
        })
    }

    fn remove_revision(&self, table: Table, revision: u64) -> Result<(), TransportError> {
        self.call(|state| state.rows.retain(|(of, _), row| *of != table || row.revision != revision))
    }

    fn remove(&self, table: Table, key: &str) -> Result<(), TransportError> {
        self.call(|state| {
            state.rows.remove(&(table, key.into()));
        })
    }

    fn put_object(&self, bucket: Bucket, name: &str, contents: LazyContents<'_>) -> Result<(), TransportError> {
        let contents = contents()?;
        self.call(|state| {
            state.objects.insert((bucket, name.into()), contents);
        })
    }

    fn get_object(&self, bucket: Bucket, name: &str) -> Result<Option<Vec<u8>>, TransportError> {
        self.call(|state| state.objects.get(&(bucket, name.into())).cloned())
    }

    fn delete_object(&self, bucket: Bucket, name: &str) -> Result<(), TransportError> {
        self.call(|state| {
            state.objects.remove(&(bucket, name.into()));
        })
    }
}
