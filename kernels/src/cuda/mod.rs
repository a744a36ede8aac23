//! CUDA kernels as committed PTX, and the pure functions that turn work into launches.
//!
//! Nothing here calls a driver: a device address is only a number. The kernels' source is in
//! `source/`, and `tools/build_ptx.py` compiles it to `ptx/`.

mod kv;
mod launch;
mod model;
mod product;
mod ptx;
mod row_map;
mod step;

pub use kv::{KvLayout, PAGE_POSITIONS};
pub use launch::{Address, Launch};
pub use model::ModelLayout;
pub use ptx::{Function, MIN_COMPUTE_CAPABILITY, MIN_DRIVER_VERSION, Module, modules};
pub use row_map::{RowBuffers, RowMap};
pub use step::{StepShape, row_table};

/// The code that lays out memory and launches the kernels. It shapes a result as much as the PTX does.
pub const LAUNCH_SOURCES: [&str; 6] = [
    include_str!("kv.rs"),
    include_str!("launch.rs"),
    include_str!("model.rs"),
    include_str!("product.rs"),
    include_str!("row_map.rs"),
    include_str!("step.rs"),
];
