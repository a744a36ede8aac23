//! Stored operands kept in memory, so that a weight is read, hashed and narrowed once for all its jobs.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use joulemux_kernels::{Dtype, Tensor};

use super::TensorRef;
use super::element::narrow_to_int8;
use crate::JobError;

/// Counted for each entry's bookkeeping, so that tiny tensors are bounded too.
const ENTRY_BYTES: u64 = 1024;

/// A tensor, with what has been worked out from it.
#[derive(Debug)]
pub(super) struct Operand {
    pub(super) tensor: Tensor,
    digest: OnceLock<TensorRef>,
    narrowed: OnceLock<Result<Arc<Self>, JobError>>,
}

impl Operand {
    pub(super) fn new(tensor: Tensor, digest: Option<TensorRef>) -> Arc<Self> {
        Arc::new(Self { tensor, digest: digest.map(OnceLock::from).unwrap_or_default(), narrowed: OnceLock::new() })
    }

    pub(super) fn digest(&self) -> TensorRef {
        *self.digest.get_or_init(|| TensorRef::of(&self.tensor))
    }

    /// As a GEMM takes it: int32 is narrowed if every value fits.
    pub(super) fn for_gemm(self: Arc<Self>) -> Result<Arc<Self>, JobError> {
        if self.tensor.dtype() != Dtype::Int32 {
            return Ok(self);
        }
        self.narrowed.get_or_init(|| Ok(Self::new(narrow_to_int8(&self.tensor)?, None))).clone()
    }

    fn size_bytes(&self) -> u64 {
        let bytes = self.tensor.bytes().len() as u64;
        ENTRY_BYTES + bytes + if self.tensor.dtype() == Dtype::Int32 { bytes / 4 } else { 0 }
    }
}

/// Drops the least recently used operands beyond its budget.
pub(super) struct Cache {
    budget_bytes: u64,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Each with the turn of its last use.
    operands: HashMap<TensorRef, (Arc<Operand>, u64)>,
    by_turn: BTreeMap<u64, TensorRef>,
    size_bytes: u64,
}

impl Cache {
    pub(super) fn new(budget_bytes: u64) -> Self {
        Self { budget_bytes, contents: Mutex::default() }
    }

    pub(super) fn contains(&self, key: TensorRef) -> bool {
        self.contents.lock().unwrap().operands.contains_key(&key)
    }

    pub(super) fn get(&self, key: TensorRef) -> Option<Arc<Operand>> {
        let mut contents = self.contents.lock().unwrap();
        let operand = contents.remove(key)?;
        contents.push(key, Arc::clone(&operand));
        Some(operand)
    }

    pub(super) fn insert(&self, key: TensorRef, operand: Arc<Operand>) {
        let Some(room_bytes) = self.budget_bytes.checked_sub(operand.size_bytes()) else { return };
        let mut contents = self.contents.lock().unwrap();
        contents.remove(key);
        while contents.size_bytes > room_bytes {
            let oldest = *contents.by_turn.values().next().expect("the size is that of the entries");
            contents.remove(oldest);
        }
        contents.push(key, operand);
    }

    pub(super) fn remove(&self, key: TensorRef) {
        self.contents.lock().unwrap().remove(key);
    }
}

impl Contents {
    fn push(&mut self, key: TensorRef, operand: Arc<Operand>) {
        let turn = self.by_turn.last_key_value().map_or(0, |(last, _)| last + 1);
        self.size_bytes += operand.size_bytes();
        self.by_turn.insert(turn, key);
        self.operands.insert(key, (operand, turn));
    }

    fn remove(&mut self, key: TensorRef) -> Option<Arc<Operand>> {
        let (operand, turn) = self.operands.remove(&key)?;
        self.by_turn.remove(&turn);
        self.size_bytes -= operand.size_bytes();
        Some(operand)
    }
}

#[cfg(test)]
mod tests {
    use joulemux_kernels::Values;

    use super::*;

    #[test]
    fn the_least_recently_used_goes_first_and_one_over_the_budget_displaces_nothing() {
        let cache = Cache::new(2 * (ENTRY_BYTES + 10));
        let insert = |key, len| {
            cache
                .insert(TensorRef([key; 32]), Operand::new(Tensor::new(vec![len], Values::Int8(vec![0; len])).unwrap(), None))
        };
        insert(0, 10);
        insert(1, 10);
        cache.get(TensorRef([0; 32])).unwrap();
        insert(2, 10);
        insert(3, 5000);
        assert_eq!([0, 1, 2, 3].map(|key| cache.contains(TensorRef([key; 32]))), [true, false, true, false]);
    }
}
