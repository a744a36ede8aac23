//! What callers were told and what nodes did, and the checks on that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joulemux_protocol::{AttemptEnding, JobResponse, JobState, SettledAttempt};

use super::broker::BrokerState;
use crate::message::{Attempt, AttemptResult, decode};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct History {
    /// By their numbers.
    pub(super) executions: Vec<FinishedAttempt>,
    /// By job, the executions whose response a caller has been given.
    pub(super) answers: BTreeMap<String, BTreeSet<usize>>,
    /// By key, the jobs that a caller has been told of.
    jobs_of_keys: BTreeMap<String, BTreeSet<String>>,
    /// The jobs that a caller was told are queued.
    pub(super) queued_jobs: BTreeSet<String>,
    /// By job, each attempt that a settlement names as chosen.
    chosen: BTreeMap<String, Vec<SettledAttempt>>,
    pub(super) adoptions: usize,
    pub(super) handovers: usize,
    /// The jobs that have two answers for a reason that docs/cluster.md gives.
    pub(super) excused_jobs: usize,
    pub(super) violations: Vec<Violation>,
    /// For whoever reads a failure.
    pub(super) events: Vec<(Duration, String)>,
}

/// An attempt that ran to its end.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct FinishedAttempt {
    pub(super) job_id: String,
    pub(super) attempt: Attempt,
    /// Whether its node knew of no earlier attempt.
    pub(super) is_first: bool,
    /// Whether it ran on its owner, and that was without the broker at some time before it had committed.
    pub(super) was_cut_off: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Violation {
    TwoAnswers { job_id: String },
    TwoChosenAttempts { job_id: String },
    TwoJobs { key: String },
    WrongStream { job_id: String, tokens: Vec<u32> },
    NeverEnded { job_id: String },
}

impl History {
    pub(super) fn execution_of(response: &JobResponse) -> usize {
        response.seed.as_ref().unwrap().parse().unwrap()
    }

    /// Returns its number.
    pub(super) fn record_execution(&mut self, execution: FinishedAttempt) -> usize {
        self.executions.push(execution);
        self.executions.len() - 1
    }

    /// Notes what a caller was told, in answer to a request with this key or to a poll.
    pub(super) fn record_answer(&mut self, state: &JobState, key: Option<&str>) {
        let job_id = match state {
            JobState::Response(response) => {
                self.answers.entry(response.id.clone()).or_default().insert(Self::execution_of(response));
                &response.id
            }
            JobState::Summary(summary) => &summary.id,
            _ => unreachable!("a simulated job has a response or a summary"),
        };
        if let Some(key) = key {
            self.jobs_of_keys.entry(key.into()).or_default().insert(job_id.clone());
        }
    }

    pub(super) fn record_settlement(&mut self, job_id: &str, attempts: Vec<SettledAttempt>) {
        let chosen = attempts.into_iter().filter(|attempt| attempt.ending == AttemptEnding::Chosen);
        self.chosen.entry(job_id.into()).or_default().extend(chosen);
    }

    /// Adds to `violations` each job that has two results, and each key that has two jobs.
    pub(super) fn check(&mut self, broker: &BrokerState) {
        for (key, job_ids) in &self.jobs_of_keys {
            if job_ids.len() > 1 {
                self.violations.push(Violation::TwoJobs { key: key.clone() });
            }
        }
        let job_ids: BTreeSet<String> = self.answers.keys().chain(self.chosen.keys()).cloned().collect();
        for job_id in job_ids {
            let mut results = self.answers.get(&job_id).cloned().unwrap_or_default();
            if self.count_unexcused(&results, broker) > 1 {
                self.violations.push(Violation::TwoAnswers { job_id });
                continue;
            }
            if results.len() > 1 {
                self.excused_jobs += 1;
            }
            // A settlement must agree with the callers, and with every other settlement.
            for chosen in self.chosen.get(&job_id).into_iter().flatten() {
                results.extend(self.find_execution(&job_id, chosen));
            }
            if self.count_unexcused(&results, broker) > 1 {
                self.violations.push(Violation::TwoChosenAttempts { job_id });
            }
        }
    }

    fn find_execution(&self, job_id: &str, chosen: &SettledAttempt) -> Option<usize> {
        let attempt = Attempt { node: chosen.node.clone(), number: chosen.attempt, sent_by: chosen.sent_by.clone() };
        self.executions.iter().position(|execution| execution.job_id == job_id && execution.attempt == attempt)
    }

    /// How many of these results of one job stand side by side, beyond what docs/cluster.md allows. It allows an
    /// owner's own result that could not be committed, and one more result each time that the broker loses its memory.
    fn count_unexcused(&self, results: &BTreeSet<usize>, broker: &BrokerState) -> usize {
        if results.len() < 2 {
            return results.len();
        }
        let mut by_restarts: BTreeMap<u32, BTreeSet<usize>> = BTreeMap::new();
        let mut uncommitted = results.clone();
        for accepted in &broker.accepted_results {
            if let Ok(response) = decode::<AttemptResult>(&accepted.value).unwrap().result
                && let number = Self::execution_of(&response)
                && results.contains(&number)
            {
                by_restarts.entry(accepted.restarts).or_default().insert(number);
                uncommitted.remove(&number);
            }
        }
        uncommitted.retain(|&number| {
            let execution = &self.executions[number];
            let was_refused = execution.is_first
                && execution.attempt.sent_by.is_none()
                && broker.failed_result_calls.contains(&execution.job_id);
            !execution.was_cut_off && !was_refused
        });
        uncommitted.len() + by_restarts.values().map(BTreeSet::len).max().unwrap_or(0)
    }
}
