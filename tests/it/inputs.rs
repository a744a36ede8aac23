//! The many ways to write one tensor or job.
