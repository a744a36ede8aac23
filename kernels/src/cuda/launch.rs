//! One kernel launch, as data.

use super::Function;

/// An address in device memory.
pub type Address = u64;

/// A kernel, its grid and its argument. Grids have one dimension, which reaches 2^31 - 1 blocks
/// where the others end at 65,535.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel.
    pub function: Function,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// The struct that is the kernel's only parameter.
    pub argument: Vec<u64>,
}

impl Launch {
    /// The argument is laid out as C lays out `addresses` followed by `words`.
    pub(super) fn new(function: Function, blocks: usize, threads: usize, addresses: &[Address], words: &[u32]) -> Self {
        assert!((1..1 << 31).contains(&blocks), "{function:?} cannot have {blocks} blocks");
        let pairs = words.chunks(2).map(|pair| pair.iter().rfold(0, |joined, &word| joined << 32 | u64::from(word)));
        let argument = addresses.iter().copied().chain(pairs).collect();
        Self { function, blocks: word(blocks), threads: word(threads), argument }
    }
}

/// A count as a kernel takes it.
pub(super) fn word(count: usize) -> u32 {
    count.try_into().expect("checked work is counted in 32 bits")
}

/// The address `bytes` after `base`.
pub(super) fn offset(base: Address, bytes: usize) -> Address {
    base + bytes as u64
}
