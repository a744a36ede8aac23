//! Several nodes. The one that accepts a job owns it: it routes among its own fabrics and the others',
//! sends out attempts until one has a result, and answers. docs/cluster.md has the design.
//!
//! Everything between nodes passes through a [`Network`], whose side this module never sees.

mod adoption;
mod card;
mod errand;
mod follow;
mod guest;
mod held;
mod keeper;
mod key_claim;
mod leftovers;
mod letter;
mod lookup;
mod network;
mod node;
mod offers;
mod order;
mod peers;
mod questions;
mod second_opinion;
mod settlement;
mod tensors;
mod transfers;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use joulemux_receipts::{Log, Witness};

pub(crate) use card::ModelCard;
pub(crate) use errand::Reply;
pub(crate) use held::{Accepted, HANDED_OVER};
pub(crate) use key_claim::{KeyClaim, Traced};
pub use network::{Bucket, EXPIRY, Network, Row, Table, Ticket, Unreachable};
pub use node::Node;
pub(crate) use offers::Demand;
pub(crate) use order::{Attempt, Brief};
pub use peers::Membership;
pub(crate) use questions::Question;
pub(crate) use second_opinion::Claimed;

use crate::Error;

const MAX_NAME_BYTES: usize = 63;
const RETRY_PERIOD: Duration = Duration::from_millis(250);

/// Whether `name` can be a node's. It goes into fabric ids, subjects and keys.
pub fn is_node_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// What an engine knows of its cluster.
pub(crate) struct Nodes {
    pub(crate) name: String,
    pub(crate) witness: Witness,
    started_us: u64,
    network: OnceLock<Arc<dyn Network>>,
    peers: peers::Peers,
    mailboxes: letter::Mailboxes,
    guests: guest::Guests,
    leftovers: leftovers::Leftovers,
    /// A second writer of an object would remove the chunks of the first.
    storing: transfers::Transfers,
    fetching: transfers::Transfers,
    /// Names the card that was last published.
    card_digest: Mutex<String>,
}

impl Nodes {
    pub(crate) fn new(name: &str, log: &Log) -> Result<Self, Error> {
        Ok(Self {
            name: name.into(),
            witness: Witness::open(log)?,
            started_us: joulemux_meter::now_us(),
            network: OnceLock::new(),
            peers: peers::Peers::default(),
            mailboxes: letter::Mailboxes::default(),
            guests: guest::Guests::default(),
            leftovers: leftovers::Leftovers::default(),
            storing: transfers::Transfers::default(),
            fetching: transfers::Transfers::default(),
            card_digest: Mutex::default(),
        })
    }

    /// Fails at once while this node is apart, so that no job waits for a broker that is not there.
    fn network(&self) -> Result<&dyn Network, Unreachable> {
        self.peers.check_joined()?;
        Ok(&**self.network.get().expect("a node joins through its network"))
    }

    /// Repeats a call for as long as an election takes, unless this node is apart.
    fn through_election<T>(&self, mut call: impl FnMut() -> Result<T, Unreachable>) -> Result<T, Unreachable> {
        let started = Instant::now();
        loop {
            match call() {
                Err(_) if self.network().is_ok() && started.elapsed() < network::ELECTION => {
                    std::thread::sleep(RETRY_PERIOD);
                }
                result => return result,
            }
        }
    }
}
