//! What workers say that they did.

use std::ops::AddAssign;

use joulemux_util::scale;

/// A piece of work that ran on a domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Who pays for it. The spans of several owners may overlap.
    pub owner: u64,
    /// When it began, by [`now_us`](crate::now_us).
    pub start_us: u64,
    /// When it ended.
    pub end_us: u64,
    /// The CPU time that it used. It is 0 for a GPU's work, which gets a span of its own even on the host's domain.
    pub cpu_ns: u64,
    /// Its time at its calibrated or rated power above idle. This is its weight.
    pub expected_uj: u64,
    /// Half the width of a 90% interval around `expected_uj`.
    pub expected_uncertainty_uj: u64,
    /// Whether a counter measured that power.
    pub calibrated: bool,
}

/// Spans, or parts of them, added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SpanTotals {
    pub(crate) weight_uj: u64,
    pub(crate) uncertainty_uj: u64,
    pub(crate) cpu_ns: u64,
    /// The weight of the spans that have CPU time.
    pub(crate) cpu_weight_uj: u64,
    /// The time on the device, in which a batched step counts once.
    pub(crate) busy_us: u64,
    /// The sum of the spans' lengths.
    pub(crate) length_us: u64,
    pub(crate) uncalibrated_us: u64,
}

impl SpanTotals {
    /// `span` must end after it starts.
    pub(crate) fn of(span: &Span) -> Self {
        let weight_uj = span.expected_uj.max(1);
        let length_us = span.end_us - span.start_us;
        Self {
            weight_uj,
            uncertainty_uj: span.expected_uncertainty_uj,
            cpu_ns: span.cpu_ns,
            cpu_weight_uj: if span.cpu_ns > 0 { weight_uj } else { 0 },
            busy_us: length_us,
            length_us,
            uncalibrated_us: if span.calibrated { 0 } else { length_us },
        }
    }

    /// Takes out `part ÷ whole` of the work. What is lost to rounding stays behind.
    pub(crate) fn split_off(&mut self, part: u64, whole: u64) -> Self {
        let taken = self.combine(*self, |value, _| scale(value, part, whole));
        *self = self.combine(taken, u64::saturating_sub);
        taken
    }

    /// Whether a counter stands behind nearly all of the weight.
    pub(crate) fn is_calibrated(&self) -> bool {
        self.uncalibrated_us <= self.length_us / 20
    }

    fn combine(self, other: Self, by: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            weight_uj: by(self.weight_uj, other.weight_uj),
            uncertainty_uj: by(self.uncertainty_uj, other.uncertainty_uj),
            cpu_ns: by(self.cpu_ns, other.cpu_ns),
            cpu_weight_uj: by(self.cpu_weight_uj, other.cpu_weight_uj),
            busy_us: by(self.busy_us, other.busy_us),
            length_us: by(self.length_us, other.length_us),
            uncalibrated_us: by(self.uncalibrated_us, other.uncalibrated_us),
        }
    }
}

impl AddAssign for SpanTotals {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

/// Work that is taken to be spread evenly over a stretch of time, which is never empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkSegment {
    pub(crate) start_us: u64,
    pub(crate) end_us: u64,
    pub(crate) work: SpanTotals,
}

impl WorkSegment {
    /// Takes out the work that was done before `until_us`.
    pub(crate) fn split_before(&mut self, until_us: u64) -> SpanTotals {
        let until_us = until_us.clamp(self.start_us, self.end_us);
        let taken = self.work.split_off(until_us - self.start_us, self.end_us - self.start_us);
        self.start_us = until_us;
        taken
    }

    fn absorb(&mut self, other: &Self) {
        self.start_us = self.start_us.min(other.start_us);
        self.end_us = self.end_us.max(other.end_us);
        self.work += other.work;
    }
}

/// Segments in bounded memory. When there are too many, adjacent ones are joined, which blurs only their times.
#[derive(Debug, Default)]
pub(crate) struct WorkSegments<const MAX_LEN: usize>(pub(crate) Vec<WorkSegment>);

impl<const MAX_LEN: usize> WorkSegments<MAX_LEN> {
    pub(crate) fn push(&mut self, segment: WorkSegment) {
        self.0.push(segment);
        if self.0.len() > MAX_LEN
            && let Some(whole) = self.joined()
        {
            self.0.sort_by_key(|segment| segment.start_us);
            // Segments that start in the same one of `MAX_LEN ÷ 2` equal cells become one.
            let cell = |segment: &WorkSegment| {
                scale(segment.start_us - whole.start_us, MAX_LEN as u64 / 2, whole.end_us - whole.start_us)
            };
            self.0.dedup_by(|later, earlier| {
                let is_close = cell(later) == cell(earlier);
                if is_close {
                    earlier.absorb(later);
                }
                is_close
            });
        }
    }

    /// All the work, from its first start to its last end.
    pub(crate) fn joined(&self) -> Option<WorkSegment> {
        self.0.iter().copied().reduce(|mut whole, segment| {
            whole.absorb(&segment);
            whole
        })
    }
}
