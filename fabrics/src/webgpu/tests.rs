//! Faults and splits that no caller can bring about. The rest is in `tests/it/webgpu.rs`.

use std::sync::Arc;

use joulemux_kernels::decode::{Plan, Row, Shape, Slot, seeded_plan};
use joulemux_kernels::wgsl::{KernelSet, ShaderJob, Target, softmax_jobs};
use joulemux_kernels::{Matrix, random};
use wgpu::{AdapterInfo, Backend, DeviceType};

use super::memory::MAX_IDLE_BYTES;
use super::resident::ResidentBuffers;
use super::{Webgpu, adapter, threads};
use crate::conform::{self, CaseOutcome};
use crate::{Fabric, FabricError, RunError, Sequences, Silicon};

const UNTOUCHED: u8 = 0xA5;

fn open_with(target: Target, capacity_bytes: u64) -> Option<Webgpu> {
    let opened = adapter::list().and_then(|infos| adapter::open(0, &infos[0], target, capacity_bytes));
    let reason = match opened.map(|fabric| (fabric.own_cases().unwrap().into_iter().find(CaseOutcome::refuses), fabric))
    {
        Ok((None, fabric)) => return Some(fabric),
        Ok((Some(outcome), _)) => format!("the driver is refused: {outcome:?}"),
        Err(unavailable) => unavailable.reason,
    };
    joulemux_testing::skip("webgpu", reason);
    None
}

fn open(capacity_bytes: u64) -> Option<Webgpu> {
    open_with(Target::new(KernelSet::Invocation), capacity_bytes)
}

fn model(vocabulary: usize) -> Arc<Plan> {
    let heads = 4;
    let kv_heads = 4;
    let head_dim = 64;
    let shape = Shape {
        layers: 2,
        hidden: 64,
        intermediate: 64,
        heads,
        kv_heads,
        head_dim,
        vocabulary,
        context: 4096,
        wide_keys: false,
    };
    Arc::new(seeded_plan(shape, 1, 0, true).unwrap())
}

fn token(position: u32) -> [Row; 1] {
    [Row { slot: Slot(0), position, token: 1, wants_logits: true, long_rope: false }]
}

/// A softmax whose last launch wgpu rejects.
fn invalid_job(fabric: &Webgpu) -> ShaderJob<'static> {
    let mut job = softmax_jobs(fabric.device.target, &[1.0; 4], 4).next().unwrap();
    job.launches[3].workgroups = [65_536, 1];
    job
}

#[test]
fn splitting_everything_changes_no_bit() {
    for set in KernelSet::ALL {
        let target = Target { set, part_bytes: 16_500, slab_bytes: 16_000, submission_work: 1 << 26 };
        let Some(fabric) = open_with(target, u64::MAX) else { return };
        let failures: Vec<_> = conform::run(&fabric).unwrap().into_iter().filter(CaseOutcome::refuses).collect();
        assert_eq!(failures, [], "{set:?}");
    }
}

#[test]
fn a_lost_device_gives_errors_and_no_output() {
    let Some(fabric) = open(u64::MAX) else { return };
    let mut gemm = fabric.gemm_i8(Matrix::new(&[2], 1)).unwrap();
    let mut decoder = fabric.decoder(&model(8)).unwrap();
    let mut product = [0];
    // And the row's flags.
    let mut logits = [0; 8 + 1];
    gemm.run(&[3], &mut product).unwrap();
    decoder.step(&token(0), &mut logits).unwrap();
    let logits_before = logits;

    fabric.device.device.destroy();
    let errors = [
        gemm.run(&[4], &mut product).err(),
        decoder.step(&token(1), &mut logits).err(),
        decoder.read_kv(Slot(0), 0..1).err(),
        fabric.gemm_f32(Matrix::new(&[1.0], 1)).err(),
        fabric.decoder(&model(8)).err(),
        fabric.own_cases().err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Some(FabricError::Lost(_)))), "{errors:?}");
    assert_eq!((product, logits), ([6], logits_before));
    drop((gemm, decoder));
    assert_eq!(fabric.usage().device_bytes, 0);
}

#[test]
fn work_that_is_dropped_in_silence_gives_no_output() {
    let Some(fabric) = open(u64::MAX) else { return };
    fabric.device.device.on_uncaptured_error(Arc::new(drop));
    let mut out = [UNTOUCHED; 16];
    let outcome = ResidentBuffers::new(&fabric.device).run(&invalid_job(&fabric), &mut out);
    assert!(matches!(&outcome, Err(FabricError::Lost(text)) if text.contains("not finished")), "{outcome:?}");
    assert_eq!(out, [UNTOUCHED; 16]);
}

#[test]
fn a_thousand_rejected_jobs_leave_no_trace() {
    let Some(fabric) = open(u64::MAX) else { return };
    let job = invalid_job(&fabric);
    for _ in 0..1000 {
        let mut out = [UNTOUCHED; 16];
        let outcome = ResidentBuffers::new(&fabric.device).run(&job, &mut out);
        assert!(matches!(&outcome, Err(FabricError::Driver(text)) if text.contains("65535")), "{outcome:?}");
        assert_eq!((out, fabric.usage().device_bytes), ([UNTOUCHED; 16], 0));
    }
    let mut out = [0.0; 4];
    fabric.softmax(4).unwrap().run(&[1.0; 4], &mut out).unwrap();
    assert_eq!(out, [0.25; 4]);
}

#[test]
fn what_cannot_fit_is_out_of_memory_and_leaves_room_for_what_can() {
    let Some(fabric) = open(1 << 20) else { return };
    assert!(matches!(fabric.decoder(&model(1 << 15)).err(), Some(FabricError::OutOfMemory(_))));
    let b = random::int8s(1, 1 << 21);
    assert!(matches!(fabric.gemm_i8(Matrix::new(&b, 1024)).err(), Some(FabricError::OutOfMemory(_))));
    assert_eq!(fabric.usage().device_bytes, 0);

    let mut sequences = Sequences::load(&fabric, &model(8)).unwrap();
    let first_logits = sequences.step(&token(0)).unwrap();
    let bytes_with_one_token = fabric.usage().device_bytes;
    let error = (1..4096).find_map(|position| sequences.step(&token(position)).err());
    assert!(matches!(error, Some(RunError::Fabric(FabricError::OutOfMemory(_)))), "{error:?}");
    assert_eq!(sequences.step(&token(0)).unwrap(), first_logits);
    assert!(fabric.usage().device_bytes <= bytes_with_one_token);
}

#[test]
fn the_pool_is_bounded() {
    let Some(fabric) = open(u64::MAX) else { return };
    for mebibytes in 1..40 {
        let mut job = softmax_jobs(fabric.device.target, &[1.0], 1).next().unwrap();
        job.launches.clear();
        job.scratch[1].1 = mebibytes << 21;
        ResidentBuffers::new(&fabric.device).run(&job, &mut [0; 4]).unwrap();
        assert!((1..=MAX_IDLE_BYTES).contains(&fabric.usage().device_bytes));
    }
}

#[test]
fn our_other_threads_are_not_taken_for_the_drivers() {
    let is_driver_thread = |name: &str| threads::is_driver_thread(name, "jmx-webgpu:0", "joulemux");
    assert!(["llvmpipe-0", "joulemu:disk$0", "jmx-webgpu:0"].into_iter().all(is_driver_thread));
    assert!(!["jmx-cpu-1", "jmx-webgpu:1", "joulemux"].into_iter().any(is_driver_thread));
}

fn adapter_info(device_type: DeviceType, name: &str, pci_address: &str) -> AdapterInfo {
    AdapterInfo {
        name: name.into(),
        device_pci_bus_id: pci_address.into(),
        ..AdapterInfo::new(device_type, Backend::Vulkan)
    }
}

#[test]
fn real_gpus_come_first_in_the_order_of_their_addresses() {
    let sorted = [
        adapter_info(DeviceType::DiscreteGpu, "z", "0000:01:00.0"),
        adapter_info(DeviceType::DiscreteGpu, "y", "0000:41:00.0"),
        adapter_info(DeviceType::IntegratedGpu, "x", "0000:00:02.0"),
        adapter_info(DeviceType::Cpu, "llvmpipe", ""),
    ];
    assert!(sorted.is_sorted_by(|a, b| adapter::order(a) < adapter::order(b)));
}

#[test]
fn an_adapter_is_described_by_its_silicon_and_its_kernels() {
    let integrated = adapter_info(DeviceType::IntegratedGpu, "x", "0000:00:02.0");
    let [first, second] = KernelSet::ALL.map(|set| adapter::describe(&integrated, set));
    assert_eq!(first.silicon, Silicon::Gpu { integrated: true, uuid: None, pci_address: Some("0000:00:02.0".into()) });
    assert_ne!(first.kernel_digest, second.kernel_digest);
    let software = adapter_info(DeviceType::Cpu, "llvmpipe", "");
    assert_eq!(adapter::describe(&software, KernelSet::Invocation).silicon, Silicon::Host);
    let first_choices = [integrated, software].map(|info| adapter::preferred_sets(&info)[0]);
    assert_eq!(first_choices, [KernelSet::Workgroup, KernelSet::Invocation]);
}
