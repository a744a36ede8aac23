//! All that is known about one domain. Marks and spans come in and shares go out, with no clock, thread or device.

use std::collections::HashMap;
use std::time::Duration;

use crate::attribute::{Scene, attribute};
use crate::baseline::IdleWatch;
use crate::clock::MILLISECOND_US;
use crate::neighbours::Neighbours;
use crate::poller::Mark;
use crate::sensor::{Hardware, Spec};
use crate::statement::Totals;
use crate::timeline::Timeline;
use crate::work::{Piece, Pieces, Work};
use crate::{MeterError, MeterInfo, MeterStatement, Share, Span};

/// Power is taken to be back at idle this long after a job, or this many ticks.
const COOL_DOWN_US: u64 = 100 * MILLISECOND_US;
const COOL_DOWN_TICKS: u64 = 3;
/// Beyond this many owners, some were never forgotten, and the older half is dropped.
const MAX_OWNERS: usize = 1 << 16;

/// One owner's spans.
type Account = Pieces<128>;

pub(crate) struct Books {
    spec: Spec,
    rated_core_mw: u64,
    pub(crate) timeline: Timeline,
    pub(crate) idle: IdleWatch,
    pub(crate) totals: Totals,
    neighbours: Neighbours,
    accounts: HashMap<u64, Account>,
    /// The times of the last span, which the other rows of a batched step repeat.
    last_span_us: (u64, u64),
    /// When each task that is still running began.
    open_since_us: Vec<u64>,
}

/// An owner's spans, taken out of the books to be settled.
pub(crate) struct Claim {
    account: Account,
    whole: Piece,
}

impl Claim {
    /// It can be settled once a mark includes this time.
    pub(crate) fn end_us(&self) -> u64 {
        self.whole.end_us
    }
}

impl Books {
    pub(crate) fn new(spec: Spec, rated_core_mw: u64) -> Self {
        Self {
            spec,
            rated_core_mw,
            timeline: Timeline::default(),
            idle: IdleWatch::default(),
            totals: Totals::default(),
            neighbours: Neighbours::default(),
            accounts: HashMap::new(),
            last_span_us: (0, 0),
            open_since_us: Vec::new(),
        }
    }

    /// `last_held_us` is when a job last held the domain.
    pub(crate) fn add_mark(&mut self, mark: Mark, last_held_us: u64) {
        let quiet_since_us = last_held_us + COOL_DOWN_US.max(COOL_DOWN_TICKS * self.spec.tick_us);
        self.idle.add_mark(&mark, quiet_since_us, &self.spec);
        if self.spec.hardware != Hardware::Gpu {
            self.neighbours.add_mark(&mark);
        }
        if let Some(earlier) = self.timeline.last() {
            self.totals.add_mark(earlier, &mark);
        }
        self.timeline.add_mark(mark);
    }

    pub(crate) fn begin(&mut self, since_us: u64) {
        self.open_since_us.push(since_us);
    }

    pub(crate) fn end(&mut self, since_us: u64) {
        if let Some(index) = self.open_since_us.iter().position(|&open_us| open_us == since_us) {
            self.open_since_us.swap_remove(index);
        }
    }

    pub(crate) fn record(&mut self, span: Span) {
        let start_us = span.start_us.min(u64::MAX - 1);
        let span = Span { start_us, end_us: span.end_us.max(start_us + 1), ..span };
        let times_us = (span.start_us, span.end_us);
        let joins_a_batch = std::mem::replace(&mut self.last_span_us, times_us) == times_us;
        let piece = Piece { start_us, end_us: span.end_us, work: Work::of(&span, joins_a_batch) };
        self.timeline.add_work(piece);
        self.accounts.entry(span.owner).or_default().push(piece);
        if self.accounts.len() > MAX_OWNERS {
            let last_active_us = |account: &Account| account.0.last().map_or(0, |piece| piece.end_us);
            let mut ages: Vec<_> =
                self.accounts.iter().map(|(&owner, account)| (last_active_us(account), owner)).collect();
            let (older, ..) = ages.select_nth_unstable(MAX_OWNERS / 2);
            older.iter().for_each(|(_, owner)| self.forget(*owner));
        }
    }

    pub(crate) fn forget(&mut self, owner: u64) {
        self.accounts.remove(&owner);
    }

    /// Forgets the owner, and returns its spans if they can be settled.
    pub(crate) fn claim(&mut self, owner: u64) -> Result<Claim, MeterError> {
        let account = self.accounts.remove(&owner).unwrap_or_default();
        let whole = account.joined().ok_or(MeterError::NoSpans)?;
        let [actual, shortest] =
            [whole.end_us - whole.start_us, self.spec.shortest_window_us()].map(Duration::from_micros);
        if actual < shortest {
            return Err(MeterError::TooShort { actual, shortest });
        }
        Ok(Claim { account, whole })
    }

    pub(crate) fn settle(&mut self, claim: &Claim) -> Result<Share, MeterError> {
        let window = self.timeline.bracket(claim.whole.start_us, claim.whole.end_us)?;
        let open_us = |&since_us: &u64| window.last.at_us.saturating_sub(since_us.max(window.first.at_us));
        let scene = Scene {
            spec: &self.spec,
            window: &window,
            baseline: self.idle.baseline().ok_or(MeterError::NoBaseline)?,
            open_us: self.open_since_us.iter().map(open_us).sum(),
            others_core: self.neighbours.core_power(),
            rated_core_mw: self.rated_core_mw,
        };
        let mut share = attribute(&scene, claim.whole.work)?;

        let above_idle_uj = self.timeline.claim_above_idle(&window, &claim.account.0, share.above_idle_uj);
        if above_idle_uj == 0 {
            return Err(MeterError::Unresolved);
        }
        let idle_uj = self.timeline.claim_idle(&window, share.window.idle_mw, share.total_uj - share.above_idle_uj);
        share.window.withheld_uj = share.total_uj - above_idle_uj - idle_uj;
        share.uncertainty_uj += share.above_idle_uj - above_idle_uj;
        Ok(Share { above_idle_uj, total_uj: above_idle_uj + idle_uj, ..share })
    }

    pub(crate) fn statement(&self, info: &MeterInfo) -> Option<MeterStatement> {
        Some(self.totals.statement(info, &self.spec.channels, self.timeline.last()?))
    }
}
