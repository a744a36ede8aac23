//! All that is known about one domain. Snapshots and spans come in and shares go out, with no clock, thread or device.

use std::collections::HashMap;
use std::time::Duration;

use crate::attribute::{WindowContext, attribute};
use crate::baseline::BaselineTracker;
use crate::clock::MILLISECOND_US;
use crate::other_processes::OtherProcesses;
use crate::poller::CounterSnapshot;
use crate::sensor::{Hardware, SensorSpec};
use crate::span::{SpanTotals, WorkSegment, WorkSegments};
use crate::statement::StatementTotals;
use crate::timeline::Timeline;
use crate::{MeterError, MeterInfo, MeterStatement, Share, Span};

/// Power is taken to be back at idle this long after a job, or this many ticks.
const COOL_DOWN_US: u64 = 100 * MILLISECOND_US;
const COOL_DOWN_TICKS: u64 = 3;
/// Beyond this many owners, some were never forgotten, and the older half is dropped.
const MAX_OWNERS: usize = 1 << 16;

/// What is kept of one owner's spans.
type OwnerSegments = WorkSegments<128>;

pub(crate) struct DomainHistory {
    spec: SensorSpec,
    rated_core_mw: u64,
    pub(crate) timeline: Timeline,
    pub(crate) idle: BaselineTracker,
    pub(crate) totals: StatementTotals,
    other_processes: OtherProcesses,
    owners: HashMap<u64, OwnerSegments>,
    /// The times of the last span, which the other rows of a batched step repeat. The device is busy only once.
    last_span_us: (u64, u64),
    /// When each task that is still running began.
    open_since_us: Vec<u64>,
}

/// An owner's spans, taken out of the history to be settled.
pub(crate) struct OwnerSpans {
    segments: OwnerSegments,
    whole: WorkSegment,
}

impl OwnerSpans {
    /// It can be settled once a snapshot includes this time.
    pub(crate) fn end_us(&self) -> u64 {
        self.whole.end_us
    }
}

impl DomainHistory {
    pub(crate) fn new(spec: SensorSpec, rated_core_mw: u64) -> Self {
        Self {
            spec,
            rated_core_mw,
            timeline: Timeline::default(),
            idle: BaselineTracker::default(),
            totals: StatementTotals::default(),
            other_processes: OtherProcesses::default(),
            owners: HashMap::new(),
            last_span_us: (0, 0),
            open_since_us: Vec::new(),
        }
    }

    /// `last_active_us` is when a job last used the domain.
    pub(crate) fn add_snapshot(&mut self, snapshot: CounterSnapshot, last_active_us: u64) {
        let quiet_since_us = last_active_us + COOL_DOWN_US.max(COOL_DOWN_TICKS * self.spec.tick_us);
        self.idle.add_snapshot(&snapshot, quiet_since_us, &self.spec);
        if self.spec.hardware != Hardware::Gpu {
            self.other_processes.add_snapshot(&snapshot);
        }
        if let Some(earlier) = self.timeline.last() {
            self.totals.add_snapshot(earlier, &snapshot);
        }
        self.timeline.add_snapshot(snapshot);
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
        let mut work = SpanTotals::of(&span);
        if std::mem::replace(&mut self.last_span_us, times_us) == times_us {
            work.busy_us = 0;
        }
        let segment = WorkSegment { start_us, end_us: span.end_us, work };
        self.timeline.add_work(segment);
        self.owners.entry(span.owner).or_default().push(segment);
        if self.owners.len() > MAX_OWNERS {
            let last_span_end_us = |segments: &OwnerSegments| segments.0.last().map_or(0, |segment| segment.end_us);
            let mut ages: Vec<_> =
                self.owners.iter().map(|(&owner, segments)| (last_span_end_us(segments), owner)).collect();
            let (older, ..) = ages.select_nth_unstable(MAX_OWNERS / 2);
            for (_, owner) in older.iter() {
                self.forget(*owner);
            }
        }
    }

    pub(crate) fn forget(&mut self, owner: u64) {
        self.owners.remove(&owner);
    }

    /// Forgets the owner, and returns its spans if they can be settled.
    pub(crate) fn take_spans(&mut self, owner: u64) -> Result<OwnerSpans, MeterError> {
        let segments = self.owners.remove(&owner).unwrap_or_default();
        let whole = segments.joined().ok_or(MeterError::NoSpans)?;
        let actual = Duration::from_micros(whole.end_us - whole.start_us);
        let shortest = Duration::from_micros(self.spec.shortest_window_us());
        if actual < shortest {
            return Err(MeterError::TooShort { actual, shortest });
        }
        Ok(OwnerSpans { segments, whole })
    }

    pub(crate) fn settle(&mut self, spans: &OwnerSpans) -> Result<Share, MeterError> {
        let window = self.timeline.window_around(spans.whole.start_us, spans.whole.end_us)?;
        let open_us = |&since_us: &u64| window.last.at_us.saturating_sub(since_us.max(window.first.at_us));
        let context = WindowContext {
            spec: &self.spec,
            window: &window,
            baseline: self.idle.baseline().ok_or(MeterError::NoBaseline)?,
            open_us: self.open_since_us.iter().map(open_us).sum(),
            others_core: self.other_processes.core_power(),
            rated_core_mw: self.rated_core_mw,
        };
        let mut share = attribute(&context, spans.whole.work)?;

        let above_idle_uj = self.timeline.take_above_idle(&window, &spans.segments.0, share.above_idle_uj);
        if above_idle_uj == 0 {
            return Err(MeterError::Unresolved);
        }
        let idle_uj = self.timeline.take_idle(&window, share.window.idle_mw, share.total_uj - share.above_idle_uj);
        share.window.withheld_uj = share.total_uj - above_idle_uj - idle_uj;
        share.uncertainty_uj += share.above_idle_uj - above_idle_uj;
        Ok(Share { above_idle_uj, total_uj: above_idle_uj + idle_uj, ..share })
    }

    pub(crate) fn statement(&self, info: &MeterInfo) -> Option<MeterStatement> {
        Some(self.totals.statement(info, &self.spec.channels, self.timeline.last()?))
    }
}
