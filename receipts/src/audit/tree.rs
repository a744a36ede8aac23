//! Hash tiles, each proven against the checkpoint before any of its hashes is used.
//!
//! The partial tiles at the tree's right edge together give the root. Every other tile is full, and
//! folds to one hash of the tile above it.

use super::source::{self, Source};
use super::{AuditError, FaultKind};
use crate::checkpoint::TreeHead;
use crate::merkle::{self, Hash, Subtree};
use crate::tile::{FULL, HEIGHT, LEVELS, Layer, Tile};

pub(super) struct Tree<'a> {
    source: &'a dyn Source,
    size: u64,
    levels: Vec<Level>,
}

struct Level {
    edge: Option<(Tile, Vec<Hash>)>,
    /// The full tile that was used last, by its number.
    latest: Option<(u64, Vec<Hash>)>,
}

impl<'a> Tree<'a> {
    pub(super) fn open(source: &'a dyn Source, TreeHead { size, root }: TreeHead) -> Result<Self, AuditError> {
        let level = |level| {
            let layer = Layer::Hashes(level);
            let edge = layer.tile((size >> layer.tree_level()) / FULL, size);
            Ok(Level { edge: edge.map(|tile| Ok((tile, fetch(source, tile)?))).transpose()?, latest: None })
        };
        let mut tree = Self { source, size, levels: (0..LEVELS).map(level).collect::<Result<_, AuditError>>()? };
        if tree.root(size)? != root {
            let edge = tree.levels.iter().flat_map(|level| &level.edge).map(|(tile, _)| tile.describe());
            let edge = edge.collect::<Vec<_>>().join(" or ");
            return Err(FaultKind::Edited.in_log(format!("the checkpoint's root does not follow from {edge}")));
        }
        Ok(tree)
    }

    /// The root of the first `size` entries.
    pub(super) fn root(&mut self, size: u64) -> Result<Hash, AuditError> {
        merkle::root(size, |Subtree { level, position }| {
            let (first, count) = (position << (level % HEIGHT), 1 << (level % HEIGHT));
            Ok(merkle::fold(&self.hashes(level / HEIGHT, first / FULL)?[(first % FULL) as usize..][..count]))
        })
    }

    /// The hashes of a tile that is in the tree.
    pub(super) fn hashes(&mut self, level: u32, number: u64) -> Result<&[Hash], AuditError> {
        let tile = Layer::Hashes(level).tile(number, self.size).expect("only tiles of this tree are asked for");
        let slot = level as usize;
        if tile.width == FULL && self.levels[slot].latest.as_ref().is_none_or(|(latest, _)| *latest != number) {
            let expected = self.hashes(level + 1, number / FULL)?[(number % FULL) as usize];
            let hashes = fetch(self.source, tile)?;
            if merkle::fold(&hashes) != expected {
                return Err(FaultKind::Edited.in_log(format!("{} does not match the checkpoint", tile.describe())));
            }
            self.levels[slot].latest = Some((number, hashes));
        }
        match &self.levels[slot] {
            Level { edge: Some((edge, hashes)), .. } if *edge == tile => Ok(hashes),
            Level { latest, .. } => Ok(&latest.as_ref().expect("it has just been fetched").1),
        }
    }
}

fn fetch(source: &dyn Source, tile: Tile) -> Result<Vec<Hash>, AuditError> {
    let file = source::open_tile(source, tile)?;
    let bytes = source::read(file.contents, tile, FULL * size_of::<Hash>() as u64)?;
    let width = if file.has_grown { FULL } else { tile.width };
    match bytes.as_chunks() {
        (hashes, []) if hashes.len() as u64 == width => Ok(hashes[..tile.width as usize].to_vec()),
        (hashes, rest) => {
            let kind =
                if rest.is_empty() && (hashes.len() as u64) < width { FaultKind::Dropped } else { FaultKind::Edited };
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

    impl Source for Hashes {
        fn fetch(&self, path: &str) -> io::Result<Option<Box<dyn Read>>> {
            let tile = Tile::parse(path).unwrap();
            let hash = |position| self.0[&Subtree { level: tile.layer.tree_level(), position }];
            Ok(Some(Box::new(Cursor::new(tile.items().flat_map(hash).collect::<Vec<_>>()))))
        }
    }

    /// Too many entries to sign in a test, so the tree is made of bare hashes.
    #[test]
    fn three_levels_of_tiles_give_every_earlier_root_and_hide_no_edit() {
        let sizes = [1, 255, 256, 257, 513, 65_535, 65_536, 65_537, 65_792, 66_000];
        let (mut frontier, mut hashes) = (Frontier::load(0, Err).unwrap(), Hashes(BTreeMap::new()));
        let heads = sizes.map(|size| {
            for index in frontier.size()..size {
                hashes.0.extend(frontier.push(merkle::leaf_hash(&index.to_be_bytes())));
            }
            TreeHead { size, root: frontier.root() }
        });
        for (newest, head) in heads.iter().enumerate() {
            let mut tree = Tree::open(&hashes, *head).unwrap();
            heads[..newest].iter().for_each(|old| assert_eq!(tree.root(old.size), Ok(old.root)));
        }
        for (level, position, tile) in [(0, 300, "tile/0/001 "), (8, 7, "tile/1/000 "), (16, 0, "tile/2/000.p/1 ")] {
            let flip = |hashes: &mut Hashes| hashes.0.get_mut(&Subtree { level, position }).unwrap()[0] ^= 1;
            flip(&mut hashes);
            let error = Tree::open(&hashes, heads[9]).and_then(|mut tree| tree.root(257)).unwrap_err();
            assert!(error.to_string().contains(tile), "{error}");
            flip(&mut hashes);
        }
    }
}
