//! The interface that each backend implements.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_kernels::{Arithmetic, Matrix};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{FabricError, Unavailable};

/// Opens one device, on the thread that will use it.
pub type Opener = Box<dyn FnOnce() -> Result<Box<dyn Fabric>, Unavailable> + Send>;

/// A device and its compiled kernels. It is made, used and dropped on one thread.
///
/// Shapes are launch arguments: no method compiles anything for a new shape. What a method returns
/// owns its device memory, and gives it back when dropped.
pub trait Fabric {
    /// What the fabric is.
    fn info(&self) -> &FabricInfo;

    /// What the fabric has used so far.
    fn usage(&self) -> FabricUsage;

    /// How many sets of kernels the fabric can choose from. It opens with number 0, its first choice.
    fn variants(&self) -> usize {
        1
    }

    /// Whether only timing them can tell which of those sets is the quickest. Otherwise the earlier is.
    fn variants_need_timing(&self) -> bool {
        true
    }

    /// Changes the set of kernels, and with it [`Fabric::info`]. Nothing that the fabric made may be alive.
    fn select_variant(&mut self, _variant: usize) {}

    /// The numbers of host threads that the fabric can compute with, most first. It opens with the first.
    fn thread_counts(&self) -> Vec<u32> {
        vec![1]
    }

    /// From now on, computes with this one of its [`Fabric::thread_counts`]. No result depends on it.
    fn use_threads(&self, _count: u32) {}

    /// Packs the right operand of an int8 GEMM. The kernel maps rows of K to rows of N.
    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError>;

    /// Packs the right operand of an f32 GEMM. The kernel maps rows of K to rows of N.
    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError>;

    /// A kernel that maps rows of `cols` values to their softmax.
    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError>;

    /// Whether it has the decode step of this arithmetic.
    fn decodes_in(&self, arithmetic: Arithmetic) -> bool {
        arithmetic == Arithmetic::CURRENT
    }

    /// Packs a model's weights.
    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError>;

    /// Runs the conformance cases that only this kind of fabric has, such as its language's
    /// integer semantics. They run before the common cases.
    fn own_cases(&self) -> Result<Vec<CaseOutcome>, FabricError> {
        Ok(Vec::new())
    }
}

/// A map from rows to rows, whose weight, if it has one, is resident on the device.
pub trait Kernel<Input, Output> {
    /// Fills all of `out`, with one row for each of the one or more whole rows in `rows`.
    fn run(&mut self, rows: &[Input], out: &mut [Output]) -> Result<(), FabricError>;

    /// For benchmarks: fills `out` as [`Kernel::run`] does, and gives the device's own time for `repeats`
    /// runs in a row, with input and output resident. A fabric without such a clock does nothing.
    fn time_on_device(
        &mut self,
        _rows: &[Input],
        _out: &mut [Output],
        _repeats: u32,
    ) -> Result<Option<Duration>, FabricError> {
        Ok(None)
    }
}

/// A resident model and the KV caches of its sequences. Call it through [`crate::Sequences`],
/// which checks the arguments and knows how many positions each slot holds.
pub trait Decoder {
    /// Runs 1 to `MAX_STEP_ROWS` rows. A slot's rows are adjacent and at consecutive positions, and
    /// the slot, which is made on first use, holds every earlier position. `out` gets the logits of
    /// the rows that want them, and then each row's [flags](joulemux_kernels::decode::Saturation::flag).
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError>;

    /// Copies out one or more positions that the slot holds. Beyond a layer's
    /// [last ones](joulemux_kernels::decode::Attention::kept_positions), any bytes will do.
    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError>;

    /// Writes one or more positions of a slot that holds every earlier one.
    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError>;

    /// Frees a slot's memory, if it has any.
    fn release(&mut self, slot: Slot);
}

/// What a fabric is. A verdict on it holds while `device`, `driver` and `kernel_digest` stay the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FabricInfo {
    /// The device's name.
    pub device: String,
    /// The driver and its version, and the variant in use; on the CPU, that is the instruction set.
    pub driver: String,
    /// The SHA-256, in hex, of the code that computes on the device.
    pub kernel_digest: String,
    /// Where the work draws its power.
    pub silicon: Silicon,
}

/// Where a fabric's work draws its power.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Silicon {
    /// The host's cores: a CPU fabric, or a software GPU.
    Host,
    /// A GPU. Whichever of the identifiers is known joins it to its meter.
    Gpu {
        /// Whether it is inside the CPU package.
        integrated: bool,
        /// As CUDA and NVML report it.
        uuid: Option<[u8; 16]>,
        /// Such as `0000:01:00.0`.
        pci_address: Option<String>,
    },
}

/// Counters of one fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FabricUsage {
    /// Modules and pipelines compiled since the fabric was opened.
    pub compilations: u64,
    /// Device memory held now, pooled buffers included. A CPU fabric pools nothing and reports 0.
    pub device_bytes: u64,
    /// Host CPU time of the fabric's own thread and of the threads that compute for it.
    pub host_cpu_ns: u64,
}

/// The result of one conformance case.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaseOutcome {
    /// The case's name.
    pub name: String,
    /// Whether a difference refuses the fabric. Behaviour that no kernel relies on is only reported.
    pub required: bool,
    /// How the result differed from the expected one, if it did.
    pub difference: Option<String>,
}

impl CaseOutcome {
    /// Whether this outcome keeps the fabric from being admitted.
    pub fn refuses(&self) -> bool {
        self.required && self.difference.is_some()
    }
}

/// A value for [`FabricInfo::kernel_digest`].
pub(crate) fn kernel_digest<S: AsRef<[u8]>>(sources: impl IntoIterator<Item = S>) -> String {
    let mut digest = Sha256::new();
    for source in sources {
        digest.update(Sha256::digest(source));
    }
    hex::encode(digest.finalize())
}
