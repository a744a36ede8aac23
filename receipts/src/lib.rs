//! Signed receipts, their Merkle log and their offline verifier.
