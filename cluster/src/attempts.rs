//! A job's attempts as its owner saw them, which become its settlement.

use joulemux_protocol::{AttemptEnding, FabricFailure, SettledAttempt};

use crate::message::Attempt;

pub(crate) fn attempt_topic(job_id: &str, number: u32) -> String {
    format!("{job_id}/{number}")
}

pub(crate) struct AttemptHistory {
    /// An attempt counts as lost until more is known.
    attempts: Vec<SettledAttempt>,
    /// Of the process that the last attempt was sent to, if this one sent it.
    last_started_us: Option<u64>,
}

impl AttemptHistory {
    /// Goes on from the last attempt that the broker has on record.
    pub(crate) fn new(recorded: Option<SettledAttempt>) -> Self {
        Self { attempts: Vec::from_iter(recorded), last_started_us: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    pub(crate) fn last(&self) -> Option<&SettledAttempt> {
        self.attempts.last()
    }

    /// Adds the next attempt. One that may still be running in that very process is taken up again under its number.
    pub(crate) fn begin(
        &mut self,
        node: &str,
        started_us: Option<u64>,
        sent_by: Option<String>,
        fabric: String,
    ) -> &SettledAttempt {
        let is_same_process = started_us.is_some() && started_us == self.last_started_us;
        let repeated = self
            .attempts
            .pop_if(|last| last.node == node && is_same_process && last.ending != AttemptEnding::ResultLost);
        let number = match repeated {
            Some(repeated) => repeated.attempt,
            None => self.last().map_or(1, |last| last.attempt + 1),
        };
        self.last_started_us = started_us;
        self.attempts.push(SettledAttempt {
            node: node.into(),
            attempt: number,
            sent_by,
            fabric,
            ending: AttemptEnding::Lost,
        });
        &self.attempts[self.attempts.len() - 1]
    }

    pub(crate) fn end_last(&mut self, ending: AttemptEnding) {
        self.attempts.last_mut().expect("only an attempt that has begun can end").ending = ending;
    }

    /// Marks the attempt that gave the result, which an earlier owner may have made.
    pub(crate) fn choose(&mut self, winner: Attempt) {
        let known = self.attempts.iter_mut().find(|known| {
            known.node == winner.node
                && known.attempt == winner.number
                && known.sent_by.is_some() == winner.sent_by.is_some()
        });
        match known {
            Some(known) => {
                known.ending = AttemptEnding::Chosen;
                known.sent_by = winner.sent_by;
            }
            None => self.attempts.push(SettledAttempt {
                fabric: format!("{}/*", winner.node),
                node: winner.node,
                attempt: winner.number,
                sent_by: winner.sent_by,
                ending: AttemptEnding::Chosen,
            }),
        }
    }

    /// Those that may still be running.
    pub(crate) fn lost(&self) -> impl Iterator<Item = &SettledAttempt> {
        self.attempts.iter().filter(|attempt| attempt.ending == AttemptEnding::Lost)
    }

    /// Whether any attempt did not give the result. Even one that was declined may be delivered again.
    pub(crate) fn has_unchosen(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.ending != AttemptEnding::Chosen)
    }

    /// For a later attempt's receipt. An error's own words may quote the caller's data, or name a host.
    pub(crate) fn failures(&self) -> Vec<FabricFailure> {
        let failures = self.attempts.iter().map(|attempt| {
            let cause = match attempt.ending {
                AttemptEnding::Declined => "its node declined the attempt, or gave it up",
                AttemptEnding::ResultLost => "its result could not be committed",
                AttemptEnding::Lost | AttemptEnding::Chosen | AttemptEnding::Superseded => {
                    "nothing more was heard of the attempt"
                }
            };
            FabricFailure { fabric: attempt.fabric.clone(), error: cause.into() }
        });
        failures.collect()
    }

    /// A job with one attempt, whose fate is known, needs no settlement.
    pub(crate) fn settlement(&self) -> Option<Vec<SettledAttempt>> {
        match &self.attempts[..] {
            [] | [SettledAttempt { ending: AttemptEnding::Chosen | AttemptEnding::Declined, .. }] => None,
            attempts => Some(attempts.into()),
        }
    }
}
