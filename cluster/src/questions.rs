//! Asking other nodes for what only they have, so that a caller may turn to any node.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use joulemux_receipts::Challenge;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::letter::{Letter, Says};
use super::{Node, Nodes};
use crate::desk::JobFilter;
use crate::jobs::random_bytes;
use crate::tensors::TensorRef;
use crate::{IdempotencyKey, JobError};

const TICK: Duration = Duration::from_millis(200);

pub(super) type Answered = Result<Vec<u8>, JobError>;

/// A node that has nothing to say answers `not_found`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    Job {
        caller: String,
        id: String,
    },
    Jobs(JobFilter),
    Cancel {
        caller: String,
        id: String,
    },
    Transcript {
        caller: String,
        id: String,
    },
    /// What a request with this key would get there.
    Repeat {
        caller: String,
        key: IdempotencyKey,
        is_async: bool,
        /// The job that the broker has under the key.
        claimed_by: Option<String>,
    },
    /// The bundles of a job's attempts and its settlement. Without a caller, anybody's.
    Receipts {
        caller: Option<String>,
        id: String,
    },
    HasTensor {
        caller: String,
        name: TensorRef,
    },
    /// Asks for a copy in the object store.
    ShareTensor {
        caller: String,
        name: TensorRef,
        object: String,
    },
    DeleteTensor {
        caller: String,
        name: TensorRef,
    },
    /// The latest checkpoint, and the proof that it extends the last one that was cosigned.
    Extension(Challenge),
}

impl Question {
    fn patience(&self) -> Duration {
        Duration::from_secs(match self {
            Self::ShareTensor { .. } => 300,
            // An answer may hold a large result, or wait for a step to end.
            Self::Job { .. } | Self::Cancel { .. } | Self::Repeat { claimed_by: Some(_), .. } => 30,
            _ => 5,
        })
    }
}

pub(super) fn is_found(answer: &Answered) -> bool {
    !answer.as_ref().is_err_and(|error| error.code == ErrorCode::NotFound)
}

impl Nodes {
    /// The answers of one node or of all, until each has answered or gone, or one `is_enough`.
    pub(crate) fn ask(
        &self,
        node: Option<&str>,
        question: &Question,
        is_enough: impl Fn(&Answered) -> bool,
    ) -> Vec<(String, Answered)> {
        let is_asked = |name: &String| node.is_none_or(|node| node == name);
        let mut awaited: BTreeSet<String> = self.peers.all().keys().filter(|name| is_asked(name)).cloned().collect();
        let Ok(topic) = random_bytes::<12>().map(hex::encode) else { return Vec::new() };
        let (mailbox, asked_at, mut answers) = (self.mailboxes.open(&topic), Instant::now(), Vec::new());
        self.tell(node, &topic, Says::Question(question.clone()), &[]);
        loop {
            let peers = self.peers.all();
            awaited.retain(|name| peers.get(name).is_some_and(|peer| peer.is_understood()));
            drop(peers);
            if awaited.is_empty() || self.peers.check_joined().is_err() || asked_at.elapsed() > question.patience() {
                return answers;
            }
            if let Some(Letter { from, says: Says::Answer(error), body, .. }) = mailbox.next(TICK) {
                let answer = error.map_or(Ok(body), Err);
                if is_enough(&answer) {
                    awaited.clear();
                }
                awaited.remove(&from);
                answers.push((from, answer));
            }
        }
    }

    /// The first answer that is not `not_found`.
    pub(crate) fn ask_first(&self, node: Option<&str>, question: &Question) -> Option<Answered> {
        self.ask(node, question, is_found).into_iter().map(|(_, answer)| answer).find(is_found)
    }
}

impl Node {
    /// Only from what this node has, so that a question never goes round.
    pub(super) fn answer(&self, question: Question) -> Answered {
        let (desk, engine) = (&self.desk, self.desk.engine());
        let json = |value: serde_json::Value| value.to_string().into_bytes();
        match question {
            Question::Job { caller, id } => Ok(desk.own_job(&caller, &id)?.as_ref().into()),
            Question::Jobs(filter) => Ok(json(json!(desk.own_jobs(&filter)?))),
            Question::Cancel { caller, id } => Ok(desk.cancel_own(&caller, &id)?.as_ref().into()),
            Question::Transcript { caller, id } => Ok(desk.own_transcript(&caller, &id)?.into()),
            Question::Repeat { caller, key, is_async, claimed_by } => {
                desk.repeat_for_peer(&caller, key, is_async, claimed_by.as_deref())
            }
            Question::Receipts { caller, id } => Ok(json(engine.own_bundles(&id, caller.as_deref())?.into())),
            Question::HasTensor { caller, name } if engine.store.has(&caller, name) => Ok(Vec::new()),
            Question::HasTensor { .. } => Err(JobError::new(ErrorCode::NotFound, "it is not on this node")),
            Question::ShareTensor { caller, name, object } => {
                match self.nodes().put_tensor(engine, &caller, name, &object) {
                    Ok(()) => Ok(Vec::new()),
                    Err(cause) => Err(JobError::new(ErrorCode::Unavailable, cause.0)),
                }
            }
            Question::DeleteTensor { caller, name } => engine.store.delete(&caller, name).map(|()| Vec::new()),
            Question::Extension(asked) => Ok(json(json!(self.nodes().witness.prove(engine.log().reader(), asked)?))),
        }
    }
}
