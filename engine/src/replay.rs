//! Computes a receipted job again, and says what differs.
