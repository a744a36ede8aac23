//! Removing a job's request, operands and result from the broker once the job has ended.
//!
//! It is a chore, so that no caller waits for it and a broker that is away gets another try.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Bucket, Node, Nodes, Table, Ticket, Unreachable};

/// By then the broker has dropped almost everything by itself.
const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) enum Leftover {
    /// An order whose node fell silent.
    Order(Ticket),
    /// A job's row of results. While `has_rivals`, an attempt may still be running somewhere.
    Result { caller: String, id: String, has_rivals: bool },
    /// The request and the operands of the asynchronous job with this id.
    Held(String),
    /// An object's name.
    Tensor(String),
}

#[derive(Default)]
pub(super) struct Leftovers {
    waiting: Mutex<VecDeque<(Instant, Leftover)>>,
    /// The objects that each of this node's asynchronous jobs needs if it is to be adopted, by the job's id.
    operands: Mutex<HashMap<String, Vec<String>>>,
    removing: Mutex<()>,
}

impl Leftovers {
    pub(super) fn add(&self, leftover: Leftover) {
        self.waiting.lock().unwrap().push_back((Instant::now(), leftover));
    }

    /// Keeps these objects until the job is added as [`Leftover::Held`].
    pub(super) fn keep_operands(&self, id: &str, objects: Vec<String>) {
        self.operands.lock().unwrap().insert(id.into(), objects);
    }

    /// For a job that another node has taken over, and will clean up after.
    pub(super) fn forget_operands(&self, id: &str) {
        self.operands.lock().unwrap().remove(id);
    }

    fn pop(&self) -> Option<(Instant, Leftover)> {
        self.waiting.lock().unwrap().pop_front()
    }
}

impl Node {
    pub(super) fn remove_leftovers(&self) -> Result<(), Unreachable> {
        let (leftovers, mut result) = (&self.nodes().leftovers, Ok(()));
        let _turn = leftovers.removing.lock().unwrap();
        let count = leftovers.waiting.lock().unwrap().len();
        for (added, leftover) in std::iter::from_fn(|| leftovers.pop()).take(count) {
            let removed = self.remove(&leftover);
            if removed != Ok(true) && added.elapsed() < PATIENCE {
                leftovers.waiting.lock().unwrap().push_back((added, leftover));
            }
            result = result.and(removed.map(drop));
        }
        result
    }

    /// Returns `false` if it is too early.
    fn remove(&self, leftover: &Leftover) -> Result<bool, Unreachable> {
        let nodes = self.nodes();
        match leftover {
            Leftover::Order(ticket) => nodes.network()?.withdraw(ticket)?,
            // Until the answer is on this node's disk, a restart would need the row.
            Leftover::Result { caller, id, .. } if self.desk.has_ended(caller, id) == Some(false) => return Ok(false),
            Leftover::Result { id, has_rivals, .. } => nodes.remove_result(id, *has_rivals)?,
            Leftover::Held(id) => {
                let operands = nodes.leftovers.operands.lock().unwrap().remove(id).into_iter().flatten();
                operands.for_each(|object| nodes.leftovers.add(Leftover::Tensor(object)));
                nodes.network()?.delete_object(Bucket::Requests, id)?;
            }
            Leftover::Tensor(object) => {
                // A job that begins to need it meanwhile waits for this, and then sends it again.
                let _transfer = nodes.storing.begin(object);
                if !nodes.leftovers.operands.lock().unwrap().values().flatten().any(|needed| needed == object) {
                    nodes.network()?.delete_object(Bucket::Tensors, object)?;
                }
            }
        }
        Ok(true)
    }
}

impl Nodes {
    fn remove_result(&self, id: &str, has_rivals: bool) -> Result<(), Unreachable> {
        // A job that has had two owners keeps its row until it expires, so that both give the same answer.
        if self.read_hold(id)?.is_some_and(|hold| hold.record.was_adopted) {
            return Ok(());
        }
        let network = self.network()?;
        network.remove(Table::Results, id)?;
        // An empty row keeps a late attempt from committing the result again.
        if has_rivals { network.write(Table::Results, id, &[]) } else { Ok(()) }
    }
}
