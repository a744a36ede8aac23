//! The length of a page of jobs or tensors.

use std::num::NonZeroUsize;

const DEFAULT_ENTRIES: usize = 100;
const MAX_ENTRIES: usize = 1000;

pub(super) fn page_entries(limit: Option<NonZeroUsize>) -> usize {
    limit.map_or(DEFAULT_ENTRIES, |limit| limit.get().min(MAX_ENTRIES))
}
