//! RFC 6962 consistency proofs, which show that a tree begins with all of a smaller one.

use std::ops::Range;

use crate::checkpoint::TreeHead;
use crate::merkle::{Hash, Subtree, children, node_hash, sha256, span_hash};

/// The last node of the old tree that the new one has whole, and then the siblings on its way up.
fn path(old_size: u64, size: u64) -> Vec<Range<u64>> {
    let mut spans = Vec::new();
    let mut node = 0..size;
    while node.end != old_size {
        let (left, right) = children(node);
        if old_size <= left.end {
            spans.push(right);
            node = left;
        } else {
            spans.push(left);
            node = right;
        }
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

pub(crate) fn verify(old: TreeHead, new: TreeHead, proof: &[Hash]) -> bool {
    if old.size == 0 {
        return old.root == sha256(&[]) && proof.is_empty();
    }
    if old.size >= new.size {
        return old == new && proof.is_empty();
    }
    let spans = path(old.size, new.size);
    let mut hashes = proof.to_vec();
    if spans[0].start == 0 {
        hashes.insert(0, old.root);
    }
    if hashes.len() != spans.len() {
        return false;
    }
    let mut old_hash = hashes[0];
    let mut new_hash = hashes[0];
    for (span, sibling) in spans.iter().zip(&hashes).skip(1) {
        if span.start < old.size {
            old_hash = node_hash(sibling, &old_hash);
            new_hash = node_hash(sibling, &new_hash);
        } else {
            new_hash = node_hash(&new_hash, sibling);
        }
    }
    old_hash == old.root && new_hash == new.root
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
            let old = head(&leaves, old_size);
            let new = head(&leaves, size);
            let proof = prove(old_size, size, stored(&leaves)).unwrap();
            assert!(verify(old, new, &proof), "{old_size} {size}");
            assert!(!verify(old, new, &[&proof[..], &[old.root]].concat()));
            assert!(old_size == size || !verify(new, old, &proof));
            for index in 0..proof.len() {
                let mut damaged = proof.clone();
                damaged[index][0] ^= 1;
                assert!(!verify(old, new, &damaged) && !verify(old, new, &proof[..index]));
            }
            if old_size > 0 {
                let mut fork = leaves.clone();
                fork[old_size as usize / 2][0] ^= 1;
                assert!(!verify(old, head(&fork, size), &prove(old_size, size, stored(&fork)).unwrap()));
            }
        }
    }
}
