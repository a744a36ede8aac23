//! Seeded tests of the pure core against a simulated machine's ground truth.

mod accounting;
mod accuracy;
mod machine;
