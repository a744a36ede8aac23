//! Replaying receipted jobs.
