//! What nodes tell each other directly. A letter may be lost, so each is repeated or has a durable twin.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Nodes, Question};
use crate::{JobError, TokenEvent};

/// One line of JSON, and then bytes that are passed on as they are.
pub(super) fn pack(head: &impl Serialize, body: &[u8]) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(head).expect("a message is plain data");
    bytes.push(b'\n');
    bytes.extend_from_slice(body);
    bytes
}

pub(super) fn unpack<T: DeserializeOwned>(mut bytes: Vec<u8>) -> Result<(T, Vec<u8>), JobError> {
    let end = bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |newline| newline + 1);
    let head = read(&bytes[..end])?;
    bytes.drain(..end);
    Ok((head, bytes))
}

pub(super) fn read<T: DeserializeOwned>(json: &[u8]) -> Result<T, JobError> {
    serde_json::from_slice(json)
        .map_err(|error| JobError::new(ErrorCode::Internal, format!("another node's message cannot be read: {error}")))
}

#[derive(Serialize, Deserialize)]
pub(super) struct Letter {
    pub(super) from: String,
    /// The attempt or the question that it is about.
    pub(super) topic: String,
    pub(super) says: Says,
    #[serde(skip)]
    pub(super) body: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Says {
    /// From a job's owner, every second: the attempt is still wanted, and so many pieces have arrived.
    Nudge {
        heard: usize,
        is_cancelled: bool,
    },
    /// From a job's owner: the job has ended without this attempt.
    Stop,
    /// Asks for a nudge, before an order that may be stale is begun.
    Knock,
    /// The answer to a nudge, and also sent for each token.
    Progress {
        first: usize,
        pieces: Vec<TokenEvent>,
    },
    /// The body is the job's outcome, whichever attempt made it. A large one is left to be read from its table.
    Done,
    /// The node did not finish the attempt, and another may.
    Declined(JobError),
    /// The attempt has a receipt but no outcome, so its number cannot be used again.
    Spent,
    Question(Question),
    /// The body is the answer, unless there is an error.
    Answer(Option<JobError>),
    /// The body is a checkpoint of the recipient's log, with the sender's cosignature.
    Cosigned,
}

/// The threads that wait for letters, by topic.
#[derive(Default)]
pub(super) struct Mailboxes(Mutex<HashMap<String, Sender<Letter>>>);

pub(super) struct Mailbox<'a> {
    all: &'a Mailboxes,
    topic: String,
    letters: Receiver<Letter>,
}

impl Mailboxes {
    pub(super) fn open(&self, topic: &str) -> Mailbox<'_> {
        let (sender, letters) = mpsc::channel();
        self.0.lock().unwrap().insert(topic.into(), sender);
        Mailbox { all: self, topic: topic.into(), letters }
    }

    /// A letter that nobody waits for is dropped.
    pub(super) fn deliver(&self, letter: Letter) {
        if let Some(mailbox) = self.0.lock().unwrap().get(&letter.topic) {
            let _ = mailbox.send(letter);
        }
    }
}

impl Mailbox<'_> {
    pub(super) fn next(&self, patience: Duration) -> Option<Letter> {
        self.letters.recv_timeout(patience).ok()
    }
}

impl Drop for Mailbox<'_> {
    fn drop(&mut self) {
        self.all.0.lock().unwrap().remove(&self.topic);
    }
}

impl Nodes {
    /// Writes to one node, or to all.
    pub(super) fn tell(&self, node: Option<&str>, topic: &str, says: Says, body: &[u8]) {
        if let Ok(network) = self.network() {
            let letter = Letter { from: self.name.clone(), topic: topic.into(), says, body: Vec::new() };
            network.tell(node, pack(&letter, body));
        }
    }
}
