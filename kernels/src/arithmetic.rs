//! The versions of the arithmetic.

/// Names the bits that every operation gives. A change of any bit is a new version beside the released ones,
/// because a stored receipt is replayed in the version that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Its GEMMs and its softmax are those of version 2. Only the reference has its decode step, for replays.
    V1,
    /// The one that docs/arithmetic.md defines.
    V2,
}

impl Arithmetic {
    /// The version that new jobs use.
    pub const CURRENT: Self = Self::V2;

    /// The arithmetic that a receipt names by this number, if this build has it.
    pub const fn from_version(version: u32) -> Option<Self> {
        match version {
            1 => Some(Self::V1),
            2 => Some(Self::V2),
            _ => None,
        }
    }

    /// The number that receipts give.
    pub const fn version(self) -> u32 {
        match self {
            Self::V1 => 1,
            Self::V2 => 2,
        }
    }
}
