//! The joulemux binary.
fn main() {}
