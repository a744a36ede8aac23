//! Seeded tests of the pure core against a simulated machine's ground truth.

mod accuracy;
mod bookkeeping;
mod world;
