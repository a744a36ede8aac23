//! RFC 6962 consistency proofs, which show that a tree begins with all of a smaller one.

use std::ops::Range;

use crate::checkpoint::TreeHead;
use crate::merkle::{Hash, Subtree, node_hash, sha256, span_hash};

/// The last node of the old tree that the new one has whole, and then the siblings on its way up.
fn path(old_size: u64, size: u64) -> Vec<Range<u64>> {
    let (mut spans, mut node) = (Vec::new(), 0..size);
    while node.end != old_size {
        let split = node.start + (1 << (node.end - node.start - 1).ilog2());
        let (left, right) = (node.start..split, split..node.end);
        let (own, sibling) = if old_size <= split { (left, right) } else { (right, left) };
        spans.push(sibling);
        node = own;
    }
    spans.push(node);
    spans.reverse();
    spans
}

/// A proof leaves the first node out if that is the old root. It is empty if there is nothing to prove.
pub(crate) fn prove<E>(
    old_size: u64,
    size: u64,
    mut read: impl FnMut(Subtree) -> Result<Hash, E>,
) -> Result<Vec<Hash>, E> {
    let spans = if (1..size).contains(&old_size) { path(old_size, size) } else { Vec::new() };
    spans.into_iter().filter(|span| *span != (0..old_size)).map(|span| span_hash(span, &mut read)).collect()
}

pub(crate) fn holds(old: TreeHead, new: TreeHead, proof: &[Hash]) -> bool {
    if old.size == 0 {
        return old.root == sha256(&[]) && proof.is_empty();
    }
    if old.size >= new.size {
        return old == new && proof.is_empty();
    }
    let spans = path(old.size, new.size);
    let hashes: Vec<Hash> = (spans[0].start == 0).then_some(old.root).into_iter().chain(proof.to_vec()).collect();
    let climb = |(old_hash, new_hash): (Hash, Hash), (span, sibling): (&Range<u64>, &Hash)| {
        if span.start < old.size {
            (node_hash(sibling, &old_hash), node_hash(sibling, &new_hash))
        } else {
            (old_hash, node_hash(&new_hash, sibling))
        }
    };
    hashes.len() == spans.len()
        && spans.iter().zip(&hashes).skip(1).fold((hashes[0], hashes[0]), climb) == (old.root, new.root)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merkle::{self, fold, leaf_hash};

    fn leaves(count: u64) -> Vec<Hash> {
        (0..count).map(|index| leaf_hash(&index.to_be_bytes())).collect()
    }

    fn stored(leaves: &[Hash]) -> impl Fn(Subtree) -> Result<Hash, ()> {
        |Subtree { level, position }| Ok(fold(&leaves[(position << level) as usize..][..1 << level]))
    }

    fn head(leaves: &[Hash], size: u64) -> TreeHead {
        TreeHead { size, root: merkle::root(size, stored(leaves)).unwrap() }
    }

    /// The three examples of RFC 6962, section 2.1.3.
    #[test]
    fn a_proof_lists_the_nodes_that_the_standard_does() {
        let leaves = leaves(7);
        for (old_size, spans) in
            [(3, &[2..3, 3..4, 0..2, 4..7][..]), (4, std::slice::from_ref(&(4..7))), (6, &[4..6, 6..7, 0..4])]
        {
            let nodes = spans.iter().map(|span| span_hash(span.clone(), &mut stored(&leaves)));
            assert_eq!(prove(old_size, 7, stored(&leaves)), nodes.collect());
        }
    }

    #[test]
    fn every_small_tree_is_proven_and_no_damaged_proof_or_fork_is() {
        let leaves = leaves(34);
        for (old_size, size) in (0..=34).flat_map(|size| (0..=size).map(move |old_size| (old_size, size))) {
            let (old, new) = (head(&leaves, old_size), head(&leaves, size));
            let proof = prove(old_size, size, stored(&leaves)).unwrap();
            assert!(holds(old, new, &proof), "{old_size} {size}");
            assert!(!holds(old, new, &[&proof[..], &[old.root]].concat()));
            assert!(old_size == size || !holds(new, old, &proof));
            for index in 0..proof.len() {
                let mut damaged = proof.clone();
                damaged[index][0] ^= 1;
                assert!(!holds(old, new, &damaged) && !holds(old, new, &proof[..index]));
            }
            if old_size > 0 {
                let mut fork = leaves.clone();
                fork[old_size as usize / 2][0] ^= 1;
                assert!(!holds(old, head(&fork, size), &prove(old_size, size, stored(&fork)).unwrap()));
            }
        }
    }
}
