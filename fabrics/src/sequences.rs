//! The checks that a decode step passes before any backend sees it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use joulemux_kernels::decode::{KvRows, MAX_STEP_ROWS, Plan, Q16_LIMIT_BITS, Row, Saturation, Slot};
use joulemux_kernels::{Arithmetic, Refusal};

use crate::{Decoder, Fabric, FabricError, RunError};

/// A model that is resident on a fabric, and the sequences that it holds there.
pub struct Sequences {
    decoder: Box<dyn Decoder>,
    plan: Arc<Plan>,
    slots: HashMap<Slot, HeldPositions>,
}

/// What a slot holds.
#[derive(Clone, Copy, Default)]
struct HeldPositions {
    count: u32,
    long_rope: bool,
    /// See [`Plan::earliest_resume`]. It is beyond `count` while rows are on their way from another slot.
    earliest_resume: u32,
}

/// What a step gives.
pub struct StepOutput {
    /// In Q16, for the rows that want them.
    pub logits: Vec<i32>,
    /// Each row's [`Saturation`] flags, but for that of the logits.
    pub flags: Vec<i32>,
}

impl Sequences {
    /// Puts the model's weights on the fabric.
    pub fn load(fabric: &dyn Fabric, plan: &Arc<Plan>) -> Result<Self, FabricError> {
        assert!(fabric.decodes_in(plan.arithmetic()), "only the reference has an earlier decode step");
        Ok(Self { decoder: fabric.decoder(plan)?, plan: Arc::clone(plan), slots: HashMap::new() })
    }

    /// How many positions the slot holds.
    pub fn held(&self, slot: Slot) -> u32 {
        self.slots.get(&slot).map_or(0, |held| held.count)
    }

    /// How many positions all slots hold.
    pub fn total_held(&self) -> u64 {
        self.slots.values().map(|held| u64::from(held.count)).sum()
    }

    /// A sequence's next rows. `rows_after` gives those for a slot that holds so many positions. If the positions that
    /// this one holds are of no use to them, the sequence starts again.
    pub fn rows_to_run(&self, slot: Slot, rows_after: impl Fn(u32) -> Vec<Row>) -> Vec<Row> {
        let rows = rows_after(self.held(slot));
        if rows.first().is_none_or(|&first| self.can_resume(first)) { rows } else { rows_after(0) }
    }

    /// Runs one step, and returns the Q16 logits of the rows that want them. It is refused if any row saturates.
    pub fn step(&mut self, rows: &[Row]) -> Result<Vec<i32>, RunError> {
        let StepOutput { logits, flags } = self.step_unchecked(rows)?;
        self.check_range(rows, &logits, &flags)?;
        Ok(logits)
    }

    /// Runs one step, whose output is not to be used before [`Self::check_range`] has passed it. A slot may go back to
    /// an earlier position, which forgets the later ones, as far as [`Plan::earliest_resume`] allows. A failed step
    /// releases its slots.
    pub fn step_unchecked(&mut self, rows: &[Row]) -> Result<StepOutput, RunError> {
        self.check_rows(rows)?;
        let logits_len = rows.iter().filter(|row| row.wants_logits).count() * self.plan.shape().vocabulary;
        let mut out = vec![0; logits_len + rows.len()];
        if let Err(error) = self.decoder.step(rows, &mut out) {
            rows.iter().for_each(|row| self.release(row.slot));
            return Err(error.into());
        }
        for run in rows.chunk_by(|a, b| a.slot == b.slot) {
            let Row { slot, position, long_rope, .. } = run[0];
            self.note_written(slot, position..position + run.len() as u32, long_rope, 0);
        }
        let flags = out.split_off(logits_len);
        Ok(StepOutput { logits: out, flags })
    }

    /// Refuses the first of these rows that saturated, and releases their slots, so that nothing builds on them.
    pub fn check_range(&mut self, rows: &[Row], logits: &[i32], flags: &[i32]) -> Result<(), Refusal> {
        // Version 1 signed whatever it got.
        if self.plan.arithmetic() == Arithmetic::V1 {
            return Ok(());
        }
        let mut logits = logits.chunks(self.plan.shape().vocabulary);
        for (row, &flags) in rows.iter().zip(flags) {
            let own = if row.wants_logits { logits.next().unwrap_or_default() } else { &[] };
            if let Some(cause) = Self::saturation(own, flags) {
                rows.iter().for_each(|row| self.release(row.slot));
                return Err(Refusal::Saturated { position: row.position, cause });
            }
        }
        Ok(())
    }

    /// What left its range in one row of a [`StepOutput`], if anything.
    pub fn saturation(logits: &[i32], flags: i32) -> Option<Saturation> {
        let magnitudes = logits.iter().fold(0, |bits, logit| bits | logit.unsigned_abs());
        Saturation::first(flags | if magnitudes >> Q16_LIMIT_BITS == 0 { 0 } else { Saturation::Logits.flag() })
    }

    /// Copies out positions that the slot holds.
    pub fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, RunError> {
        let held = self.held(slot);
        if positions.is_empty() || positions.end > held {
            return Err(Refusal::Invalid(format!("cannot read positions {positions:?} of the {held} held")).into());
        }
        let HeldPositions { long_rope, earliest_resume, .. } = self.slots[&slot];
        let mut rows = KvRows { long_rope, earliest_resume, ..self.decoder.read_kv(slot, positions)? };
        rows.clear_forgotten(&self.plan);
        Ok(rows)
    }

    /// Makes `rows` the slot's last positions. A failed write releases the slot.
    pub fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), RunError> {
        if rows.positions.is_empty() || !rows.fits(self.plan.shape()) {
            return Err(Refusal::Invalid("the KV rows do not belong to a model of this shape".into()).into());
        }
        self.check_positions(slot, rows.positions.start, rows.positions.end - 1)?;
        self.decoder.write_kv(slot, rows).inspect_err(|_| self.release(slot))?;
        self.note_written(slot, rows.positions.clone(), rows.long_rope, rows.earliest_resume);
        Ok(())
    }

    /// Forgets the slot and frees its memory.
    pub fn release(&mut self, slot: Slot) {
        self.slots.remove(&slot);
        self.decoder.release(slot);
    }

    fn note_written(&mut self, slot: Slot, positions: Range<u32>, long_rope: bool, earliest_resume: u32) {
        let before = match self.slots.get(&slot).filter(|_| positions.start > 0) {
            None => 0,
            Some(held) if held.long_rope == long_rope => held.earliest_resume,
            // Nothing can build on a mix of the two kinds of rows.
            Some(_) => u32::MAX,
        };
        let earliest_resume = earliest_resume.max(before).max(self.plan.earliest_resume(positions.end));
        self.slots.insert(slot, HeldPositions { count: positions.end, long_rope, earliest_resume });
    }

    fn can_resume(&self, row: Row) -> bool {
        let held = self.slots.get(&row.slot).copied().unwrap_or_default();
        row.position == 0 || (row.position >= held.earliest_resume && row.long_rope == held.long_rope)
    }

    fn check_rows(&self, rows: &[Row]) -> Result<(), Refusal> {
        if !(1..=MAX_STEP_ROWS).contains(&rows.len()) {
            return Err(Refusal::Invalid(format!("a step takes 1 to {MAX_STEP_ROWS} rows, not {}", rows.len())));
        }
        if let Some(row) = rows.iter().find(|row| row.token as usize >= self.plan.shape().vocabulary) {
            let detail = format!("token {} is outside the vocabulary of {}", row.token, self.plan.shape().vocabulary);
            return Err(Refusal::Invalid(detail));
        }
        let mut seen = Vec::new();
        for run in rows.chunk_by(|a, b| a.slot == b.slot && a.position.checked_add(1) == Some(b.position)) {
            let first = run[0];
            let last = run[run.len() - 1];
            if seen.contains(&first.slot) {
                return Err(Refusal::Invalid("a slot's rows must be adjacent and in order".into()));
            }
            seen.push(first.slot);
            self.check_positions(first.slot, first.position, last.position)?;
            if !self.can_resume(first) || run.iter().any(|row| row.long_rope != first.long_rope) {
                let detail = format!("the slot lacks the KV rows that position {} builds on", first.position);
                return Err(Refusal::Invalid(detail));
            }
        }
        Ok(())
    }

    fn check_positions(&self, slot: Slot, first: u32, last: u32) -> Result<(), Refusal> {
        if last as usize >= self.plan.shape().context {
            let detail = format!("position {last} is beyond the model's context of {}", self.plan.shape().context);
            return Err(Refusal::ContextLengthExceeded(detail));
        }
        if first > self.held(slot) {
            return Err(Refusal::Invalid(format!("position {first} does not follow the {} held", self.held(slot))));
        }
        Ok(())
    }
}
