//! The log's entries about the machine itself, and the saving of what has been learned.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_meter::{Domain, now_us};
use joulemux_receipts::Statement;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::admission::{self, Verdict};
use super::host::meter_key;
use super::{Fleet, Member};
use crate::JobError;
use crate::jobs::{SOFTWARE, random_bytes};

/// How often the meters are stated while there is work.
const BUSY_PERIOD: Duration = Duration::from_secs(10);
const IDLE_PERIOD: Duration = Duration::from_secs(3600);

/// When the meters were last stated.
#[derive(Default)]
pub(super) struct Books {
    stated: Option<Instant>,
    /// The idle epoch then, if the machine was idle.
    epoch: Option<u64>,
    entries_since: bool,
}

/// A time of the meters' clock in RFC 3339.
pub(crate) fn time_text(at_us: u64) -> String {
    jiff::Timestamp::from_microsecond(at_us as i64).expect("the clock is within 10,000 years of now").to_string()
}

impl Member {
    /// What a signed entry says of the fabric.
    pub(crate) fn describe(&self) -> Value {
        self.describe_as(&self.id)
    }

    pub(crate) fn describe_as(&self, id: &str) -> Value {
        let meter = self.meter.info();
        let most_mw = self.domains().map(|domain| (domain.info().domain.clone(), self.most_mw(domain)));
        json!({
            "id": id,
            "device": self.info.device,
            "driver": self.info.driver,
            "kernel_digest": self.info.kernel_digest,
            "meter": {"domain": meter.domain, "source": meter.source, "scope": meter.scope},
            "most_mw": most_mw.collect::<BTreeMap<_, _>>(),
            "host_cores": self.host.cores,
        })
    }

    /// A stored calibration may have seen more than the counter has shown to this process.
    fn most_mw(&self, domain: &Domain) -> u64 {
        let own: Vec<_> = self.recall(|learned| learned.costs.cells().filter_map(|cell| cell.draw).collect());
        let host = self.host.draw();
        let calibrated = own.iter().chain([&*host]).filter(|draw| draw.calibration.is_some());
        let on_domain = calibrated.filter(|draw| draw.domain == domain.info().domain);
        on_domain.map(|draw| 2 * (draw.active_mw + draw.idle_mw)).fold(domain.most_mw(), u64::max)
    }
}

impl Fleet {
    /// Signs and logs an entry about `subject`, and returns the digest that cites it.
    pub(crate) fn record(&self, kind: &'static str, subject: &str, mut predicate: Value) -> Result<String, JobError> {
        let id = format!("{kind}-{}", hex::encode(random_bytes::<16>()?));
        (predicate["id"], predicate["software"]) = (json!(id), json!(SOFTWARE));
        self.config.node.iter().for_each(|node| predicate["node"] = json!(node));
        predicate["finished_at"] = json!(time_text(now_us()));
        let statement = Statement {
            id,
            kind,
            subject_name: subject.into(),
            subject_sha256: Sha256::digest(subject).into(),
            predicate,
        };
        let digest = statement.digest()?;
        self.log
            .append(statement)
            .inspect_err(|error| tracing::warn!("cannot log the {kind} of {subject}: {error}"))?;
        if kind != "meter" {
            self.books.lock().unwrap().entries_since = true;
        }
        Ok(format!("sha256:{}", hex::encode(digest)))
    }

    /// Logs a verdict, unless the log already has it and it is no readmission.
    pub(super) fn record_admission(&self, member: &Member, verdict: &Verdict, is_readmission: bool) {
        let (key, refusal) = (format!("{} | {}", admission::key(&member.info), self.origin), verdict.refusal());
        if !is_readmission && self.state.get("logged verdict", &key) == Some([refusal.clone()]) {
            return;
        }
        let entry = json!({
            "fabric": member.id,
            "fabrics": [member.describe()],
            "status": if refusal.is_some() { "refused" } else { "admitted" },
            "reason": refusal,
            "readmission": is_readmission,
            "cases": verdict.cases,
            "corpus_digest": joulemux_fabrics::conform::corpus_digest(),
            "arithmetic_version": ARITHMETIC_VERSION,
        });
        if self.record("admission", &member.id, entry).is_ok() {
            self.state.put("logged verdict", &key, &[refusal]);
        }
    }

    pub(super) fn restore_baseline(&self, domain: &Domain) {
        if domain.baseline().is_none()
            && let Some(baseline) = self.state.get("baseline", &meter_key(domain, &self.origin))
        {
            domain.set_baseline(baseline);
        }
    }

    /// Closes a period now and then, until the fleet stops.
    pub(super) fn keep_books(&self) {
        loop {
            let members = self.admitted();
            let domains = members.iter().flat_map(|member| member.domains());
            let power = |domain: &Domain| Some((domain.info().domain.clone(), domain.recent_mw()?));
            self.tally.take_snapshot(domains.filter_map(power).collect());
            std::thread::park_timeout(BUSY_PERIOD);
            if self.is_stopping() {
                return;
            }
            let (epoch, books) = (self.idle_epoch(), self.books.lock().unwrap());
            let has_worked = epoch.is_none() || epoch != books.epoch || books.entries_since;
            let is_due = has_worked || books.stated.is_none_or(|stated| stated.elapsed() >= IDLE_PERIOD);
            drop(books);
            if is_due {
                self.close_books();
            }
        }
    }

    /// Logs each counter's total, and stores what has been learned.
    pub(crate) fn close_books(&self) {
        let (begun, ended) = (self.jobs_begun.load(Ordering::SeqCst), self.jobs_ended.load(Ordering::SeqCst));
        let epoch = (begun == ended).then_some(ended);
        *self.books.lock().unwrap() = Books { stated: Some(Instant::now()), epoch, entries_since: false };
        let members: Vec<Arc<Member>> = self.entries().into_iter().filter_map(|entry| entry.member).collect();
        members.iter().for_each(|member| member.save(self));
        let allowance = self.allowance.lock().unwrap().clone();
        self.state.put("allowance", "", &allowance);

        let domains = members.iter().flat_map(|member| member.domains());
        for (name, domain) in domains.map(|domain| (&domain.info().domain, domain)).collect::<BTreeMap<_, _>>() {
            let baseline = domain.baseline();
            baseline.iter().for_each(|baseline| self.state.put("baseline", &meter_key(domain, &self.origin), baseline));
            if let Some(statement) = domain.statement() {
                let mut entry = json!(statement);
                (entry["scope"], entry["baseline"]) = (json!(domain.info().scope), json!(baseline));
                entry["most_mw"] = json!(domain.most_mw());
                // A failure has been reported, and the next statement's total covers this period too.
                let _ = self.record("meter", name, entry);
            }
        }
    }
}
