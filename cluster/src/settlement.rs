//! The log entry in which a job's owner says which of several attempts gave the result.

use joulemux_meter::now_us;
use joulemux_receipts::Statement;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Attempt;
use crate::Engine;
use crate::fleet::time_text;
use crate::jobs::SOFTWARE;

/// An attempt, as its job's owner saw it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Try {
    pub(super) node: String,
    #[serde(rename = "attempt")]
    pub(super) number: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sent_by: Option<String>,
    pub(super) fabric: String,
    pub(super) ending: Ending,
    /// Of its node's process.
    #[serde(skip)]
    pub(super) node_started_us: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ending {
    Chosen,
    /// Nothing more was heard of it.
    Lost,
    Declined,
    /// It left a receipt, but its result was lost.
    Spent,
    /// It finished after another.
    Beaten,
}

impl Ending {
    /// For a later attempt's receipt. An error's own words may quote the caller's data, or name a host.
    pub(super) fn cause(self) -> &'static str {
        match self {
            Self::Declined => "its node declined the attempt, or gave it up",
            Self::Spent => "its result could not be committed",
            Self::Lost | Self::Chosen | Self::Beaten => "nothing more was heard of the attempt",
        }
    }
}

impl Try {
    pub(super) fn new(Attempt { node, number, sent_by }: &Attempt, fabric: &str) -> Self {
        let (node, sent_by, fabric) = (node.clone(), sent_by.clone(), fabric.into());
        Self { node, number: *number, sent_by, fabric, ending: Ending::Lost, node_started_us: None }
    }
}

impl Engine {
    /// A job with one attempt, whose fate is known, needs none.
    pub(super) fn log_settlement(&self, job_id: &str, caller: &str, tries: &[Try]) {
        if let [] | [Try { ending: Ending::Chosen | Ending::Declined, .. }] = tries {
            return;
        }
        let predicate = json!({
            "job_id": job_id,
            "caller": caller,
            "node": self.fleet.config.node,
            "attempts": tries,
            "software": SOFTWARE,
            "finished_at": time_text(now_us()),
        });
        let (id, subject_sha256) = (format!("{job_id}.settlement"), Sha256::digest(job_id).into());
        let statement = Statement { id, kind: "settlement", subject_name: "job-id".into(), subject_sha256, predicate };
        if let Err(error) = self.log().append(statement) {
            tracing::warn!(%error, "cannot log which attempt gave a job's result");
        }
    }
}
