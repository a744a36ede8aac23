//! The open fabrics. Each has a thread, which owns it, and a [`Device`], through which other threads send it work.

mod account;
mod batch;
mod handle;
mod host;
mod model_memory;
mod pool;
mod slices;
mod trust;
mod worker;

pub(crate) use account::{AccountId, EnergyAccount, TimeAtPower, TimedSpan, Trusted};
pub(crate) use batch::{SequenceTask, SharedGeneration};
pub(crate) use handle::{Device, TaskResult, fabric_key, is_gpu};
pub(crate) use host::Host;
pub(crate) use model_memory::{Eviction, ModelMemory};
pub(crate) use pool::{DEVICE_FIX, DevicePool, DeviceStatus};
pub(crate) use slices::{SLICE_NS, SlicedTask};
pub(crate) use worker::{Command, Worker, catch_panic};
