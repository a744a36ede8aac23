//! Hash tiles, each proven against the checkpoint before any of its hashes is used.
//!
//! The partial tiles at the tree's right edge together give the root. Every other tile is full, and
//! folds to one hash of the tile above it.

use super::source::{self, LogSource};
use super::{AuditError, LogFaultKind};
use crate::checkpoint::TreeHead;
use crate::merkle::{self, Hash, Subtree};
use crate::tile::{FULL_WIDTH, HEIGHT, LEVELS, LogTile, TileLayer};

pub(super) struct TileTree<'a> {
    source: &'a dyn LogSource,
    size: u64,
    levels: Vec<LevelCache>,
}

struct LevelCache {
    edge: Option<(LogTile, Vec<Hash>)>,
    /// The full tile that was used last, by its number.
    latest: Option<(u64, Vec<Hash>)>,
}

impl<'a> TileTree<'a> {
    pub(super) fn open(source: &'a dyn LogSource, TreeHead { size, root }: TreeHead) -> Result<Self, AuditError> {
        let mut levels = Vec::new();
        for layer in (0..LEVELS).map(TileLayer::Hashes) {
            let edge = match layer.tile((size >> layer.tree_level()) / FULL_WIDTH, size) {
                Some(tile) => Some((tile, fetch(source, tile)?)),
                None => None,
            };
            levels.push(LevelCache { edge, latest: None });
        }
        let mut tree = Self { source, size, levels };
        if tree.root(size)? != root {
            let edge = tree.levels.iter().flat_map(|level| &level.edge).map(|(tile, _)| tile.describe());
            let edge = edge.collect::<Vec<_>>().join(" or ");
            return Err(LogFaultKind::Edited.in_log(format!("the checkpoint's root does not follow from {edge}")));
        }
        Ok(tree)
    }

    /// The root of the first `size` entries.
    pub(super) fn root(&mut self, size: u64) -> Result<Hash, AuditError> {
        merkle::root(size, |Subtree { level, position }| {
            let first = position << (level % HEIGHT);
            let count = 1 << (level % HEIGHT);
            Ok(merkle::fold(
                &self.hashes(level / HEIGHT, first / FULL_WIDTH)?[(first % FULL_WIDTH) as usize..][..count],
            ))
        })
    }

    /// The hashes of a tile that is in the tree.
    pub(super) fn hashes(&mut self, level: u32, number: u64) -> Result<&[Hash], AuditError> {
        let tile = TileLayer::Hashes(level).tile(number, self.size).expect("only tiles of this tree are asked for");
        let slot = level as usize;
        if tile.width == FULL_WIDTH && self.levels[slot].latest.as_ref().is_none_or(|(latest, _)| *latest != number) {
            let expected = self.hashes(level + 1, number / FULL_WIDTH)?[(number % FULL_WIDTH) as usize];
            let hashes = fetch(self.source, tile)?;
            if merkle::fold(&hashes) != expected {
                return Err(LogFaultKind::Edited.in_log(format!("{} does not match the checkpoint", tile.describe())));
            }
            self.levels[slot].latest = Some((number, hashes));
        }
        match &self.levels[slot] {
            LevelCache { edge: Some((edge, hashes)), .. } if *edge == tile => Ok(hashes),
            LevelCache { latest, .. } => Ok(&latest.as_ref().expect("it has just been fetched").1),
        }
    }
}

fn fetch(source: &dyn LogSource, tile: LogTile) -> Result<Vec<Hash>, AuditError> {
    let file = source::open_tile(source, tile)?;
    let bytes = source::read(file.contents, tile, FULL_WIDTH * size_of::<Hash>() as u64)?;
    let width = if file.has_grown { FULL_WIDTH } else { tile.width };
    match bytes.as_chunks() {
        (hashes, []) if hashes.len() as u64 == width => Ok(hashes[..tile.width as usize].to_vec()),
        (hashes, rest) => {
            let kind = if rest.is_empty() && (hashes.len() as u64) < width {
                LogFaultKind::Dropped
            } else {
                LogFaultKind::Edited
            };
            Err(kind.in_log(format!("{} has {} bytes, not {width} hashes", tile.describe(), bytes.len())))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::{self, Cursor, Read};

    use super::*;
    use crate::merkle::Frontier;

    struct Hashes(BTreeMap<Subtree, Hash>);

    impl LogSource for Hashes {
        fn fetch(&self, path: &str) -> io::Result<Option<Box<dyn Read>>> {
            let tile = LogTile::parse(path).unwrap();
            let hash = |position| self.0[&Subtree { level: tile.layer.tree_level(), position }];
            Ok(Some(Box::new(Cursor::new(tile.items().flat_map(hash).collect::<Vec<_>>()))))
        }
    }

    /// Too many entries to sign in a test, so the tree is made of bare hashes.
    #[test]
    fn three_levels_of_tiles_give_every_earlier_root_and_hide_no_edit() {
        let sizes = [1, 255, 256, 257, 513, 65_535, 65_536, 65_537, 65_792, 66_000];
        let mut frontier = Frontier::load(0, Err).unwrap();
        let mut hashes = Hashes(BTreeMap::new());
        let heads = sizes.map(|size| {
            for index in frontier.size()..size {
                hashes.0.extend(frontier.push(merkle::leaf_hash(&index.to_be_bytes())));
            }
            TreeHead { size, root: frontier.root() }
        });
        for (newest, head) in heads.iter().enumerate() {
            let mut tree = TileTree::open(&hashes, *head).unwrap();
            for old in &heads[..newest] {
                assert_eq!(tree.root(old.size), Ok(old.root));
            }
        }
        for (level, position, tile) in [(0, 300, "tile/0/001 "), (8, 7, "tile/1/000 "), (16, 0, "tile/2/000.p/1 ")] {
            let flip = |hashes: &mut Hashes| hashes.0.get_mut(&Subtree { level, position }).unwrap()[0] ^= 1;
            flip(&mut hashes);
            let error = TileTree::open(&hashes, heads[9]).and_then(|mut tree| tree.root(257)).unwrap_err();
            assert!(error.to_string().contains(tile), "{error}");
            flip(&mut hashes);
        }
    }
}
