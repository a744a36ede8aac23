//! A fabric that gave a wrong result gets no work until an operator has it tested again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use joulemux_fabrics::FabricInfo;
use joulemux_meter::now_us;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::admission::Verdict;
use super::{Admission, Entry, Fleet, Member, Status, time_text};
use crate::JobError;

/// A quarantine names at most this many jobs. Its time covers the older ones.
const MAX_NAMED: usize = 4096;

/// The jobs that a fabric has worked on since it was last seen to be right.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Unchecked {
    since_us: u64,
    /// The oldest first, each with when its work there ended.
    jobs: VecDeque<(String, u64)>,
}

impl Unchecked {
    pub(super) fn starting_now() -> Self {
        Self { since_us: now_us(), jobs: VecDeque::new() }
    }
}

/// How a fabric was seen to be wrong.
pub(crate) struct Fault<'a> {
    pub(crate) reason: String,
    /// The job that showed it, if one did.
    pub(crate) job_id: Option<&'a str>,
    /// Whether that job was answered with the fabric's result.
    pub(crate) was_answered: bool,
}

impl<'a> Fault<'a> {
    pub(crate) fn against_reference(job_id: &'a str, was_answered: bool) -> Self {
        let reason = format!("its result for the job {job_id} differed from the reference's");
        Self { reason, job_id: Some(job_id), was_answered }
    }

    pub(crate) fn new(reason: &str) -> Self {
        Self { reason: reason.into(), job_id: None, was_answered: false }
    }
}

impl Member {
    pub(crate) fn note_job(&self, id: &str) {
        let jobs = &mut self.unchecked.lock().unwrap().jobs;
        if jobs.len() == MAX_NAMED {
            jobs.pop_front();
        }
        jobs.push_back((id.into(), now_us()));
    }

    /// The fabric was right about a job. A fault is taken to last, so it was right about those that
    /// had ended before that one began.
    pub(crate) fn vouch_until(&self, until_us: u64) {
        let mut unchecked = self.unchecked.lock().unwrap();
        unchecked.since_us = unchecked.since_us.max(until_us);
        unchecked.jobs.retain(|&(_, ended_us)| ended_us >= until_us);
    }

    /// Whether it has been quarantined since then, whatever has become of it afterwards.
    pub(crate) fn was_quarantined_since(&self, at_us: u64) -> bool {
        self.quarantined_at_us.load(SeqCst) >= at_us
    }

    /// A quarantine outlasts a change of driver or of joulemux, since the fault may be the device's.
    fn quarantine_key(&self) -> String {
        let FabricInfo { device, silicon, .. } = &self.info;
        format!("{} | {device} | {silicon:?}", self.kind)
    }
}

impl Entry {
    pub(super) fn quarantined(self, reason: String) -> Self {
        let fix = format!("check the device, then run `joulemux fabrics readmit {}`", self.id);
        Self { status: Status::Quarantined, reason: Some(reason), fix: Some(fix), ..self }
    }
}

impl Fleet {
    pub(super) fn stored_quarantine(&self, member: &Member) -> Option<String> {
        self.state.get("quarantine", &member.quarantine_key())
    }

    /// Takes a fabric out of service.
    pub(crate) fn quarantine(&self, member: &Arc<Member>, fault: Fault<'_>) {
        member.quarantined_at_us.store(now_us(), SeqCst);
        let mut is_news = false;
        self.replace(&member.id, |entry| {
            is_news = entry.status != Status::Quarantined;
            vec![if is_news { entry.quarantined(fault.reason.clone()) } else { entry }]
        });
        if is_news {
            let own = Arc::clone(member);
            member.post(move |station| station.empty(&own));
            self.record_quarantine(member, fault);
        }
    }

    /// Stores a quarantine, and logs which receipts can no longer be trusted.
    pub(super) fn record_quarantine(&self, member: &Member, Fault { reason, job_id, was_answered }: Fault<'_>) {
        tracing::error!(fabric = member.id, "quarantined: {reason}");
        self.state.put("quarantine", &member.quarantine_key(), &reason);
        let Unchecked { since_us, jobs } = member.unchecked.lock().unwrap().clone();
        let in_doubt = jobs.iter().map(|(id, _)| id.as_str()).filter(|&id| was_answered || Some(id) != job_id);
        let mut entry = json!({
            "fabric": member.id,
            "fabrics": [member.describe()],
            "reason": reason,
            "in_doubt_since": time_text(since_us),
            "in_doubt": in_doubt.collect::<Vec<_>>(),
        });
        if let Some(job_id) = job_id {
            entry["job_id"] = json!(job_id);
        }
        // The quarantine holds even if the log cannot take the entry, which has been reported.
        let _ = self.record("quarantine", &member.id, entry);
    }

    /// Runs the conformance cases on a quarantined fabric, and gives it work again if it passes.
    pub(crate) fn readmit(&self, id: &str) -> Result<(), JobError> {
        let entries = self.entries_when_settled(|_| true);
        let Some(entry) = entries.iter().find(|entry| entry.id == id) else {
            let ids: Vec<&str> = entries.iter().map(|entry| &*entry.id).collect();
            return Err(JobError::new(ErrorCode::NotFound, format!("there is no fabric {id:?}, only {}", ids.join(", "))));
        };
        let member = match (&entry.member, entry.status) {
            (Some(member), Status::Quarantined) => member,
            (_, Status::Admitted) => return Ok(()),
            _ => {
                let [reason, fix] = [&entry.reason, &entry.fix].map(|text| text.as_deref().unwrap_or_default());
                return Err(JobError::new(ErrorCode::Conflict, format!("{id} is not quarantined, but {reason}; {fix}")));
            }
        };
        let (_busy, _hold, own) = (self.activity(), member.meter.hold(), Arc::clone(member));
        let verdict = member.call(move |station| {
            station.empty(&own);
            station.fabric.use_threads(own.thread_counts[0]);
            Ok(Verdict::earn(&*station.fabric, None)?)
        });
        let stays = |cause: String| JobError::new(ErrorCode::FabricUnavailable, format!("{id} stays quarantined: {cause}"));
        let verdict = verdict.map_err(|error| stays(error.to_string()))?;
        self.record_admission(member, &verdict, true);
        if let Some(refusal) = verdict.refusal() {
            return Err(stays(refusal));
        }
        *member.unchecked.lock().unwrap() = Unchecked::starting_now();
        member.schedules.lock().unwrap().clear();
        member.learn(|_| ());
        self.state.put("quarantine", &member.quarantine_key(), &None::<String>);
        self.replace(id, |entry| vec![entry.judged(Admission { verdict, passed_over: None })]);
        Ok(())
    }
}
