//! Jobs stay within WebGPU's default limits over the whole range of shapes that is accepted.

use std::collections::HashMap;
use std::sync::LazyLock;

use naga::AddressSpace;
use serde_json::Value;

use super::{compile, every_shader};
use crate::decode::{MAX_STEP_ROWS, Row, Shape, Slot, seeded_plan};
use crate::wgsl::{Buffer, Gemm, GemmElement, KernelSet, SEMANTICS_TEXT, Semantics, Shader, ShaderJob, Target};
use crate::wgsl::{softmax_jobs, step_job, upload_jobs};
use crate::{MAX_GEMM_I8_DEPTH, MAX_SOFTMAX_COLS, MAX_TENSOR_BYTES};

const MAX_BINDING_BYTES: usize = 128 << 20;
const SMOLLM2: Shape = Shape {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    head_dim: 64,
    vocabulary: 49_152,
    context: 8192,
    wide_keys: false,
};

/// How many storage buffers each shader binds, having checked its other limits.
static BINDINGS: LazyLock<HashMap<Shader, usize>> = LazyLock::new(|| {
    let bindings = |(set, shader): (KernelSet, Shader)| {
        let (module, _) = compile(&shader.source(set));
        let globals = || module.global_variables.iter().map(|(_, global)| global);
        let in_workgroup = globals().filter(|global| global.space == AddressSpace::WorkGroup);
        let workgroup_bytes: u32 = in_workgroup.map(|global| module.types[global.ty].inner.size(module.to_ctx())).sum();
        assert!(workgroup_bytes <= if set == KernelSet::Workgroup { 16 << 10 } else { 0 }, "{shader:?}");
        assert!(module.entry_points[0].workgroup_size.iter().product::<u32>() <= 256, "{shader:?}");
        let storage = globals().filter(|global| matches!(global.space, AddressSpace::Storage { .. })).count();
        assert!(storage <= 8, "{shader:?}");
        (shader, storage)
    };
    every_shader().map(bindings).collect()
});

fn targets() -> [Target; 2] {
    KernelSet::ALL.map(Target::new)
}

fn assert_within_limits(job: &ShaderJob<'_>, target: &Target) {
    for (buffer, size_bytes) in job.resident.iter().chain(&job.scratch) {
        assert!((4..=MAX_BINDING_BYTES).contains(size_bytes), "{buffer:?} has {size_bytes} bytes");
    }
    for launch in &job.launches {
        assert!(launch.workgroups.iter().all(|count| (1..=65_535).contains(count)), "{launch:?}");
        assert_eq!(launch.buffers.len(), BINDINGS[&launch.shader], "{launch:?}");
    }
    let submissions = job.submissions(target);
    assert_eq!(submissions.iter().map(|launches| launches.len()).sum::<usize>(), job.launches.len());
    for launches in submissions {
        assert!(launches.iter().map(|launch| launch.work).sum::<u64>() <= target.submission_work);
    }
}

fn prompt(positions: std::ops::Range<usize>) -> Vec<Row> {
    positions
        .map(|position| Row {
            slot: Slot(0),
            position: position as u32,
            token: 0,
            wants_logits: true,
            long_rope: false,
        })
        .collect()
}

/// The first jobs are the largest. Zeroed pages that are never written take no memory.
fn check_largest_gemms<T: GemmElement>(deepest: usize) {
    let max_len = MAX_TENSOR_BYTES / size_of::<T>();
    let a = bytemuck::zeroed_vec::<T>(max_len);
    for k in [1, 17, 4096, 16_385, deepest] {
        let widest = (max_len / k).min(MAX_TENSOR_BYTES / 4);
        for (n, target) in [1, widest.min(4099), widest].into_iter().flat_map(|n| targets().map(|target| (n, target))) {
            let m = (max_len / k).min(MAX_TENSOR_BYTES / 4 / n);
            let gemm = Gemm::<T>::new(target, k, n);
            let upload = gemm.upload_jobs(crate::Matrix::new(&a[..k * n], n)).take(1);
            for job in upload {
                assert_within_limits(&job, &target);
            }
            for job in gemm.jobs(&a[..m * k]).take(2) {
                assert_within_limits(&job, &target);
            }
        }
    }
}

#[test]
fn the_largest_gemms_stay_within_the_limits() {
    check_largest_gemms::<i8>(MAX_GEMM_I8_DEPTH);
    check_largest_gemms::<f32>(MAX_TENSOR_BYTES / 4);
}

#[test]
fn the_largest_softmaxes_stay_within_the_limits() {
    let x = vec![0.0; MAX_TENSOR_BYTES / 4];
    for (cols, target) in [1, 64, MAX_SOFTMAX_COLS].into_iter().flat_map(|cols| targets().map(|target| (cols, target)))
    {
        let jobs: Vec<_> = softmax_jobs(target, &x, cols).collect();
        for job in jobs.iter() {
            assert_within_limits(job, &target);
        }
        assert_eq!(jobs.iter().map(|job| job.reads[0].size_bytes()).sum::<usize>(), MAX_TENSOR_BYTES);
    }
}

#[test]
fn the_largest_models_stay_within_the_limits() {
    let vocabulary = 1 << 19;
    let context = 1 << 19;
    let heads = 256;
    let head_dim = 256;
    let intermediate = 1 << 16;
    for (hidden, kv_heads) in [(1 << 14, 256), (64, 1)] {
        let shape =
            Shape { layers: 1, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, context, wide_keys: false };
        let plan = seeded_plan(shape, 1, 0, true).unwrap();
        for target in targets() {
            for job in upload_jobs(target, &plan).take(2) {
                assert_within_limits(&job.unwrap(), &target);
            }
            for positions in [0..MAX_STEP_ROWS, context - 1..context] {
                assert_within_limits(&step_job(target, &plan, &prompt(positions)), &target);
            }
        }
    }
}

#[test]
fn a_token_is_one_submission_and_reads_only_its_logits_and_its_flags() {
    let plan = seeded_plan(SMOLLM2, 1, 0, true).unwrap();
    for target in targets() {
        let job = step_job(target, &plan, &prompt(8191..8192));
        assert_eq!(job.submissions(&target).len(), 1);
        assert_eq!(
            job.reads.iter().map(|read| read.buffer).collect::<Vec<_>>(),
            [Buffer::Logits { part: 0 }, Buffer::Flags]
        );
        assert_eq!(job.writes.iter().map(|write| write.buffer).collect::<Vec<_>>(), [Buffer::Flags, Buffer::Tokens]);
    }
}

#[test]
fn a_job_can_be_sent_as_json() {
    let job = softmax_jobs(Target::new(KernelSet::Workgroup), &[0.0; 6], 3).next().unwrap();
    let launch = &serde_json::to_value(&job).unwrap()["launches"][0];
    assert_eq!((&launch["shader"], &launch["args"]), (&"softmax_max".into(), &[2, 1, 3].into()));
}

#[test]
fn a_wrong_semantics_result_is_pinned_on_its_case() {
    let cases: Vec<Value> = serde_json::from_str(SEMANTICS_TEXT).unwrap();
    let rows = cases.iter().flat_map(|case| case["rows"].as_array().unwrap().iter().map(move |row| (case, row)));
    let (names, expected): (Vec<_>, Vec<_>) =
        rows.map(|(case, row)| (case["name"].as_str().unwrap(), row[3].as_i64().unwrap() as u32)).unzip();
    let semantics = Semantics::committed();
    for (index, name) in names.into_iter().enumerate() {
        let mut results = expected.clone();
        results[index] ^= 1;
        let wrong = semantics.compare(&results).into_iter().filter(|(_, difference)| difference.is_some());
        assert_eq!(wrong.map(|(case, _)| case.name.as_str()).collect::<Vec<_>>(), [name]);
    }
}
