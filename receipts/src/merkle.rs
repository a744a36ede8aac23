//! RFC 6962 tree arithmetic, with no storage of its own.
//!
//! The hash of a complete subtree never changes. Every root, proof and tile of every tree size
//! can be made from such hashes, so they are all that a log has to keep.

use std::collections::BTreeMap;
use std::ops::Range;

use aws_lc_rs::digest::{Context, SHA256};

pub(crate) type Hash = [u8; 32];

/// The complete subtree of `2^level` leaves that starts at leaf `position * 2^level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subtree {
    pub(crate) level: u32,
    pub(crate) position: u64,
}

impl Subtree {
    /// Numbers the subtrees in the order in which a growing tree completes them.
    pub(crate) fn serial(self) -> u64 {
        let last_leaf = ((self.position + 1) << self.level) - 1;
        2 * last_leaf - u64::from(last_leaf.count_ones()) + u64::from(self.level)
    }
}

/// The hash of `parts`, joined.
pub(crate) fn sha256(parts: &[&[u8]]) -> Hash {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(part);
    }
    context.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

pub(crate) fn leaf_hash(leaf: &[u8]) -> Hash {
    sha256(&[&[0], leaf])
}

pub(crate) fn node_hash(left: &Hash, right: &Hash) -> Hash {
    sha256(&[&[1], left, right])
}

/// The hash of a complete subtree, from a whole row of its nodes.
pub(crate) fn fold(row: &[Hash]) -> Hash {
    assert!(row.len().is_power_of_two(), "{} nodes are not a whole row", row.len());
    match row.split_at(row.len() / 2) {
        ([], [only]) => *only,
        (left, right) => node_hash(&fold(left), &fold(right)),
    }
}

/// The root of the tree of the first `size` leaves.
pub(crate) fn root<E>(size: u64, mut read: impl FnMut(Subtree) -> Result<Hash, E>) -> Result<Hash, E> {
    span_hash(0..size, &mut read)
}

/// The complete subtrees that make up a node of the tree, smallest (and rightmost) first.
fn cover(mut leaves: Range<u64>) -> impl Iterator<Item = Subtree> {
    std::iter::from_fn(move || {
        if leaves.is_empty() {
            return None;
        }
        let level = (leaves.end - leaves.start).trailing_zeros();
        leaves.end -= 1 << level;
        Some(Subtree { level, position: leaves.end >> level })
    })
}

/// The hash of the node that spans `leaves`.
pub(crate) fn span_hash<E>(leaves: Range<u64>, read: &mut impl FnMut(Subtree) -> Result<Hash, E>) -> Result<Hash, E> {
    let mut right = None;
    for subtree in cover(leaves) {
        let left = read(subtree)?;
        right = Some(right.map_or(left, |right| node_hash(&left, &right)));
    }
    Ok(right.unwrap_or_else(|| sha256(&[])))
}

/// The left child spans the largest power of two that leaves something for the right.
pub(crate) fn children(node: Range<u64>) -> (Range<u64>, Range<u64>) {
    let split = node.start + (1 << (node.end - node.start - 1).ilog2());
    (node.start..split, split..node.end)
}

/// The spans of the siblings on the way from leaf `index` up to the root.
fn audit_path(index: u64, size: u64) -> Vec<Range<u64>> {
    assert!(index < size, "leaf {index} is outside a tree of {size}");
    let mut siblings = Vec::new();
    let mut node = 0..size;
    while node.end - node.start > 1 {
        let (left, right) = children(node);
        if left.contains(&index) {
            siblings.push(right);
            node = left;
        } else {
            siblings.push(left);
            node = right;
        }
    }
    siblings.reverse();
    siblings
}

/// The proof that leaf `index` is in the tree of the first `size` leaves.
pub(crate) fn inclusion_proof<E>(
    index: u64,
    size: u64,
    mut read: impl FnMut(Subtree) -> Result<Hash, E>,
) -> Result<Vec<Hash>, E> {
    audit_path(index, size).into_iter().map(|span| span_hash(span, &mut read)).collect()
}

/// The root that `proof` leads to, or `None` if no such leaf has a proof of that length.
pub(crate) fn root_from_proof(leaf: Hash, index: u64, size: u64, proof: &[Hash]) -> Option<Hash> {
    if index >= size {
        return None;
    }
    let path = audit_path(index, size);
    if path.len() != proof.len() {
        return None;
    }
    let mut hash = leaf;
    for (span, sibling) in path.iter().zip(proof) {
        hash = if span.start < index { node_hash(sibling, &hash) } else { node_hash(&hash, sibling) };
    }
    Some(hash)
}

/// The growing edge of a tree: enough to append leaves and prove them, whatever the tree's size.
pub(crate) struct Frontier {
    size: u64,
    hashes: BTreeMap<Subtree, Hash>,
}

impl Frontier {
    /// Reads one hash for each set bit of `size`.
    pub(crate) fn load<E>(size: u64, mut read: impl FnMut(Subtree) -> Result<Hash, E>) -> Result<Self, E> {
        let hashes = cover(0..size).map(|subtree| Ok((subtree, read(subtree)?)));
        Ok(Self { size, hashes: hashes.collect::<Result<_, E>>()? })
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Appends a leaf, and returns the subtrees that it completes.
    pub(crate) fn push(&mut self, leaf: Hash) -> Vec<(Subtree, Hash)> {
        let mut subtree = Subtree { level: 0, position: self.size };
        let mut hash = leaf;
        let mut completed = vec![(subtree, hash)];
        while subtree.position % 2 == 1 {
            let left = Subtree { position: subtree.position - 1, ..subtree };
            hash = node_hash(&self.hashes[&left], &hash);
            subtree = Subtree { level: subtree.level + 1, position: subtree.position / 2 };
            completed.push((subtree, hash));
        }
        self.hashes.extend(completed.iter().copied());
        self.size += 1;
        completed
    }

    pub(crate) fn root(&self) -> Hash {
        let Ok(hash) = root(self.size, |subtree| self.read(subtree));
        hash
    }

    /// The inclusion proof of a leaf that was pushed after `load`.
    pub(crate) fn prove(&self, index: u64) -> Vec<Hash> {
        let Ok(proof) = inclusion_proof(index, self.size, |subtree| self.read(subtree));
        proof
    }

    fn read(&self, subtree: Subtree) -> Result<Hash, std::convert::Infallible> {
        Ok(self.hashes[&subtree])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAX_SIZE: u64 = 70;

    fn leaves(count: u64) -> Vec<Hash> {
        (0..count).map(|index| leaf_hash(&index.to_be_bytes())).collect()
    }

    /// MTH in RFC 6962, section 2.1.
    fn naive_root(leaves: &[Hash]) -> Hash {
        if let [leaf] = leaves {
            return *leaf;
        }
        let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
        node_hash(&naive_root(left), &naive_root(right))
    }

    /// PATH in RFC 6962, section 2.1.1.
    fn naive_proof(index: usize, leaves: &[Hash]) -> Vec<Hash> {
        if leaves.len() == 1 {
            return Vec::new();
        }
        let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
        match index.checked_sub(left.len()) {
            None => [naive_proof(index, left), vec![naive_root(right)]].concat(),
            Some(index) => [naive_proof(index, right), vec![naive_root(left)]].concat(),
        }
    }

    fn stored(leaves: &[Hash]) -> impl Fn(Subtree) -> Result<Hash, Subtree> + use<> {
        let mut frontier = Frontier::load(0, Err).unwrap();
        let hashes: BTreeMap<_, _> = leaves.iter().flat_map(|leaf| frontier.push(*leaf)).collect();
        move |subtree| hashes.get(&subtree).copied().ok_or(subtree)
    }

    #[test]
    fn certificate_transparency_test_tree_has_its_known_root() {
        let mut frontier = Frontier::load(0, Err).unwrap();
        let small = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657"];
        for leaf in small.into_iter().chain(["606162636465666768696a6b6c6d6e6f"]) {
            frontier.push(leaf_hash(&hex::decode(leaf).unwrap()));
        }
        let root = "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328";
        assert_eq!(hex::encode(frontier.root()), root);
    }

    #[test]
    fn subtrees_are_numbered_as_they_are_completed() {
        let mut frontier = Frontier::load(0, Err).unwrap();
        let completed = leaves(MAX_SIZE).into_iter().flat_map(|leaf| frontier.push(leaf));
        for (serial, (subtree, _)) in (0..).zip(completed) {
            assert_eq!(subtree.serial(), serial);
        }
    }

    #[test]
    fn every_earlier_tree_is_provable_from_the_stored_hashes() {
        let leaves = leaves(MAX_SIZE);
        let read = stored(&leaves);
        for size in 1..=MAX_SIZE {
            let tree = &leaves[..size as usize];
            let root = naive_root(tree);
            assert_eq!(Frontier::load(size, &read).unwrap().root(), root);
            for (index, leaf) in (0..).zip(tree) {
                let proof = inclusion_proof(index, size, &read).unwrap();
                assert_eq!(proof, naive_proof(index as usize, tree), "leaf {index} of {size}");
                assert_eq!(root_from_proof(*leaf, index, size, &proof), Some(root));
            }
        }
    }

    #[test]
    fn a_frontier_proves_every_batch_without_further_reads() {
        let leaves = leaves(34);
        for old in 0..leaves.len() {
            let mut frontier = Frontier::load(old as u64, stored(&leaves[..old])).unwrap();
            for new in old + 1..=leaves.len() {
                frontier.push(leaves[new - 1]);
                assert_eq!(frontier.root(), naive_root(&leaves[..new]));
                for index in old..new {
                    assert_eq!(frontier.prove(index as u64), naive_proof(index, &leaves[..new]));
                }
            }
        }
    }

    #[test]
    fn appending_to_a_huge_tree_reads_one_hash_per_level() {
        let mut reads = 0;
        let size = (1 << 40) - 1;
        let read = |_| {
            reads += 1;
            Ok::<_, ()>([reads; 32])
        };
        let mut frontier = Frontier::load(size, read).unwrap();
        frontier.push([0; 32]);
        let proof = frontier.prove(size);
        assert_eq!((reads, proof.len()), (40, 40));
        assert_eq!(root_from_proof([0; 32], size, size + 1, &proof), Some(frontier.root()));
    }

    #[test]
    fn every_corruption_of_a_proof_misses_the_root() {
        for size in 1..=34 {
            let leaves = leaves(size);
            let root = Some(naive_root(&leaves));
            for (index, &leaf) in (0..).zip(&leaves) {
                let proof = naive_proof(index as usize, &leaves);
                for at in 0..proof.len() {
                    let mut edited = proof.clone();
                    edited[at][at] ^= 1;
                    assert_ne!(root_from_proof(leaf, index, size, &edited), root);
                    edited.remove(at);
                    assert_eq!(root_from_proof(leaf, index, size, &edited), None);
                }
                let longer = [&proof[..], &[leaf]].concat();
                assert_eq!(root_from_proof(leaf, index, size, &longer), None);
                for other in (0..=size).filter(|&other| other != index) {
                    assert_ne!(root_from_proof(leaf, other, size, &proof), root);
                }
            }
        }
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(256))]

        #[test]
        fn an_audit_path_spans_all_other_leaves(
            size in prop_oneof![1..=u64::MAX, Just(u64::MAX)],
            pick: u64,
        ) {
            let path = audit_path(pick % size, size);
            prop_assert!(path.len() <= 64);
            prop_assert_eq!(path.iter().map(|span| span.end - span.start).sum::<u64>(), size - 1);
        }
    }
}
