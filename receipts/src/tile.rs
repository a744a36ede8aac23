//! The paths of a C2SP tiled log, and of the envelopes that we keep beside it.
//!
//! ```text
//! checkpoint
//! tile/<L>/<N>[.p/<W>]      the hashes of 256 subtrees of 256^L entries each
//! tile/entries/<N>[.p/<W>]  256 leaves, each after its length as a big-endian u16
//! envelopes/<N>[.p/<W>]     their 256 DSSE envelopes, one on each line
//! ```
//!
//! N = 1234067 is written `x001/x234/067`. The last tile of a layer holds only W items.

use std::fmt;
use std::ops::Range;

use crate::json::parse_decimal;

pub(crate) const CHECKPOINT: &str = "checkpoint";
/// The levels of the tree that one tile spans.
pub(crate) const HEIGHT: u32 = 8;
pub(crate) const FULL_WIDTH: u64 = 1 << HEIGHT;
/// No tree of fewer than 2^64 entries has more layers of hashes.
pub(crate) const LEVELS: u32 = u64::BITS / HEIGHT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TileLayer {
    Hashes(u32),
    Leaves,
    Envelopes,
}

impl TileLayer {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        [Self::Envelopes, Self::Leaves].into_iter().chain((0..LEVELS).map(Self::Hashes))
    }

    /// How many entries one item stands for, as a power of two.
    pub(crate) fn tree_level(self) -> u32 {
        if let Self::Hashes(level) = self { level * HEIGHT } else { 0 }
    }

    /// Tile `number` as it is in a log of `size` entries, if it has begun.
    pub(crate) fn tile(self, number: u64, size: u64) -> Option<LogTile> {
        let width = (size >> self.tree_level()).checked_sub(number.checked_mul(FULL_WIDTH)?)?.min(FULL_WIDTH);
        (width > 0).then_some(LogTile { layer: self, number, width })
    }

    pub(crate) fn tiles(self, size: u64) -> impl Iterator<Item = LogTile> {
        (0..).map_while(move |number| self.tile(number, size))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogTile {
    pub(crate) layer: TileLayer,
    pub(crate) number: u64,
    pub(crate) width: u64,
}

impl LogTile {
    /// Takes each tile's one spelling, and no other.
    pub(crate) fn parse(path: &str) -> Option<Self> {
        let (layer, rest) = match path.split_once('/')? {
            ("envelopes", rest) => (TileLayer::Envelopes, rest),
            (_, rest) => match rest.split_once('/')? {
                ("entries", rest) => (TileLayer::Leaves, rest),
                (level, rest) => (TileLayer::Hashes(level.parse().ok().filter(|&level| level < LEVELS)?), rest),
            },
        };
        let (number, width) = match rest.split_once(".p/") {
            Some((number, width)) => (number, parse_decimal(width).filter(|width| (1..FULL_WIDTH).contains(width))?),
            None => (rest, FULL_WIDTH),
        };
        let tile = Self { layer, number: number.replace(['x', '/'], "").parse().ok()?, width };
        (tile.to_string() == path).then_some(tile)
    }

    pub(crate) fn is_within(self, size: u64) -> bool {
        self.layer.tile(self.number, size).is_some_and(|widest| self.width <= widest.width)
    }

    pub(crate) fn filled(self) -> Self {
        Self { width: FULL_WIDTH, ..self }
    }

    /// The positions of its items in their layer.
    pub(crate) fn items(self) -> Range<u64> {
        self.number * FULL_WIDTH..self.number * FULL_WIDTH + self.width
    }

    /// Names the tile and its entries in a message.
    pub(crate) fn describe(self) -> String {
        let Range { start, end } = self.items();
        let level = self.layer.tree_level();
        format!("{self} (entries {} to {})", start << level, (end << level) - 1)
    }
}

impl fmt::Display for LogTile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layer {
            TileLayer::Hashes(level) => write!(formatter, "tile/{level}/")?,
            TileLayer::Leaves => formatter.write_str("tile/entries/")?,
            TileLayer::Envelopes => formatter.write_str("envelopes/")?,
        }
        for group in (1..=self.number.checked_ilog(1000).unwrap_or(0)).rev() {
            write!(formatter, "x{:03}/", self.number / 1000u64.pow(group) % 1000)?;
        }
        write!(formatter, "{:03}", self.number % 1000)?;
        if self.width < FULL_WIDTH {
            write!(formatter, ".p/{}", self.width)?;
        }
        Ok(())
    }
}

pub(crate) fn join_leaves(leaves: &[Vec<u8>]) -> Vec<u8> {
    let mut tile = Vec::new();
    for leaf in leaves {
        tile.extend((leaf.len() as u16).to_be_bytes());
        tile.extend(leaf);
    }
    tile
}

/// The leaves of an entry tile. Bytes that are left over give a last `None`.
pub(crate) fn split_leaves(mut tile: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || {
        if tile.is_empty() {
            return None;
        }
        let Some((leaf, rest)) = split_first_leaf(tile) else {
            tile = &[];
            return Some(None);
        };
        tile = rest;
        Some(Some(leaf))
    })
}

fn split_first_leaf(tile: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = tile.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*length).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_has_one_path() {
        for (layer, number, width, path) in [
            (TileLayer::Hashes(0), 0, 256, "tile/0/000"),
            (TileLayer::Hashes(1), 1_234_067, 8, "tile/1/x001/x234/067.p/8"),
            (TileLayer::Leaves, 1000, 256, "tile/entries/x001/000"),
            (TileLayer::Envelopes, u64::MAX, 255, "envelopes/x018/x446/x744/x073/x709/x551/615.p/255"),
        ] {
            assert_eq!(LogTile::parse(path), Some(LogTile { layer, number, width }));
        }
        let numbers = ["0", "0000", "x000/001", "001/002", "+01", "000.p/0", "000.p/256", "000.p/01", "000/", "../000"];
        for path in numbers.map(|number| format!("tile/0/{number}")).iter().map(String::as_str).chain([
            "tile/8/000",
            "tile/00/000",
            "tiles/0/000",
            "",
        ]) {
            assert_eq!(LogTile::parse(path), None, "{path}");
        }
    }

    #[test]
    fn a_tree_of_70000_has_its_known_tiles() {
        let last = |level| TileLayer::Hashes(level).tiles(70_000).last().map(|tile| tile.to_string());
        assert_eq!(
            [0, 1, 2].map(|level| last(level).unwrap()),
            ["tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]
        );
        assert_eq!(last(3), None);
        assert!(!LogTile { layer: TileLayer::Leaves, number: u64::MAX, width: 1 }.is_within(u64::MAX));
    }
}
