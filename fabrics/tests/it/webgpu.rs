//! What only the `webgpu` fabric must do.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use joulemux_fabrics::{Fabric, FabricKind, Options, Sequences, Silicon, conform, discover, run_tensor};
use joulemux_kernels::decode::{KvRows, Row, Shape, Slot, seeded_plan};
use joulemux_kernels::wgsl::{KernelSet, Shader};
use joulemux_kernels::{MAX_SOFTMAX_COLS, Tensor, TensorPlan, Values, random};
use joulemux_util::spawn_named_scoped;
use rustix::time::{ClockId, clock_gettime};

use crate::support::{assert_same_bytes, open, reference, skip, variants};

const CHILD_VARIABLE: &str = "JOULEMUX_TEST_CHILD";
const KERNELS_VARIABLE: &str = "JOULEMUX_WEBGPU_KERNELS";
const SMALL: Shape = Shape {
    layers: 1,
    hidden: 64,
    intermediate: 64,
    heads: 4,
    kv_heads: 2,
    head_dim: 16,
    vocabulary: 9,
    context: 1 << 19,
    wide_keys: false,
};

/// Runs this binary's tests in a child process, which must pass some and print no stray line.
fn run_tests(arguments: &[&str], variables: &[(&str, &OsStr)]) {
    let mut command = Command::new(env::current_exe().unwrap());
    // Services often run without XDG_RUNTIME_DIR. Mesa's device-select layer complains of that unless it is off.
    command.env_remove("XDG_RUNTIME_DIR").env("NODEVICE_SELECT", "1");
    command.args(arguments).env(CHILD_VARIABLE, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && !stdout.contains("ok. 0 passed"), "{stdout}{stderr}");
    assert!(stderr.lines().all(|line| line.starts_with("skipped: ")), "{stderr}");
}

/// Runs `body` alone in a process with these variables, by starting the calling test again there.
fn in_child(variables: &[(&str, &OsStr)], body: impl FnOnce()) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return body();
    }
    run_tests(&["--exact", thread::current().name().unwrap()], variables);
}

fn rows(positions: std::ops::Range<u32>, token: impl Fn(u32) -> u32) -> Vec<Row> {
    positions
        .map(|position| Row { slot: Slot(0), position, token: token(position), wants_logits: true, long_rope: false })
        .collect()
}

#[test]
fn no_driver_is_a_reason_and_a_fix() {
    let missing = OsStr::new("/nonexistent/driver.json");
    in_child(&[("VK_DRIVER_FILES", missing), ("VK_ICD_FILENAMES", missing)], || {
        let unavailable = discover(FabricKind::Webgpu, &Options::default()).err().unwrap();
        assert!(unavailable.reason.contains("no Vulkan driver") && unavailable.fix.contains("install"));
    });
}

#[test]
fn an_unknown_set_of_kernels_is_a_reason_and_a_fix() {
    in_child(&[(KERNELS_VARIABLE, OsStr::new("fast"))], || {
        let unavailable = discover(FabricKind::Webgpu, &Options::default()).err().unwrap();
        assert!(unavailable.reason.contains("\"fast\"") && unavailable.fix.contains("invocation or workgroup"));
    });
}

#[test]
fn each_variant_is_named_and_runs_pipelines_of_its_own() {
    in_child(&[(KERNELS_VARIABLE, OsStr::new(""))], || {
        for mut fabric in variants(FabricKind::Webgpu) {
            let opened = fabric.info().clone();
            let plan = TensorPlan::gemm(int8s(9, 20), int8s(20, 5)).unwrap();
            let mut names = [", workgroup kernels", ", invocation kernels"];
            if opened.silicon == Silicon::Host {
                names.reverse();
            }
            assert_eq!(fabric.variants(), 2);
            for (variant, compiles) in [(0, true), (1, true), (1, false), (0, true)] {
                fabric.select_variant(variant);
                assert!(fabric.info().driver.ends_with(names[variant]), "{:?}", fabric.info());
                assert_eq!(fabric.info().kernel_digest == opened.kernel_digest, variant == 0);
                let compilations = fabric.usage().compilations;
                assert_agrees(&*fabric, &plan);
                assert_eq!(fabric.usage().compilations > compilations, compiles);
            }
            assert_eq!(*fabric.info(), opened);
        }
    });
}

#[test]
fn a_forced_set_is_the_only_variant() {
    in_child(&[(KERNELS_VARIABLE, OsStr::new("workgroup"))], || {
        for mut fabric in open(FabricKind::Webgpu, &Options::default()) {
            fabric.select_variant(0);
            assert_eq!(fabric.variants(), 1);
            assert!(fabric.info().driver.ends_with(", workgroup kernels"), "{:?}", fabric.info());
        }
    });
}

#[test]
fn the_lavapipe_that_cuts_loops_short_is_refused() {
    let Some(driver) = env::var_os("JOULEMUX_TEST_OLD_LAVAPIPE") else {
        return skip(
            "old-lavapipe",
            "JOULEMUX_TEST_OLD_LAVAPIPE does not name the driver file of Mesa 22.3's lavapipe",
        );
    };
    in_child(&[("VK_DRIVER_FILES", &driver)], || {
        let fabric = discover(FabricKind::Webgpu, &Options::default()).unwrap().remove(0)().unwrap();
        let refusals: Vec<_> =
            conform::run(&*fabric).unwrap().into_iter().filter(conform::CaseOutcome::refuses).collect();
        assert_eq!(refusals.iter().map(|outcome| outcome.name.as_str()).collect::<Vec<_>>(), ["wgsl long loop"]);
        let difference = refusals[0].difference.as_ref().unwrap();
        assert!(difference.contains("is 65535, expected 131071") && difference.contains("install Mesa 25.0"));
    });
}

#[test]
fn the_other_set_of_kernels_passes_the_same_tests() {
    let Some(first) = variants(FabricKind::Webgpu).into_iter().next() else { return };
    let other = if first.info().silicon == Silicon::Host { KernelSet::Workgroup } else { KernelSet::Invocation };
    let filters = ["corpus::webgpu", "agrees::webgpu", "both_ways::webgpu", "webgpu::either_set::"];
    run_tests(&filters, &[(KERNELS_VARIABLE, OsStr::new(other.name()))]);
}

fn cpu_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[test]
fn host_time_has_the_drivers_threads_and_no_others() {
    // On a real GPU the host spends too little to compare.
    if !variants(FabricKind::Webgpu).iter().any(|fabric| fabric.info().silicon == Silicon::Host) {
        return;
    }
    let x = Tensor::new(vec![512, 512], Values::Float32(random::floats(1, 512 * 512, [-1, 1]))).unwrap();
    let done = AtomicBool::new(false);
    let spin = || {
        while !done.load(Ordering::Relaxed) && cpu_ns(ClockId::ThreadCPUTime) < 1_000_000_000 {
            std::hint::spin_loop();
        }
        cpu_ns(ClockId::ThreadCPUTime)
    };
    let measure = || {
        // Software adapters come last.
        let fabric = open(FabricKind::Webgpu, &Options::default()).pop().unwrap();
        let charged_before_ns = fabric.usage().host_cpu_ns;
        let spent_before_ns = cpu_ns(ClockId::ProcessCPUTime);
        let bystander_ns = thread::scope(|scope| {
            let bystander = spawn_named_scoped(scope, "bystander", spin).unwrap();
            run_tensor(&*fabric, &TensorPlan::gemm(&x, &x).unwrap()).unwrap();
            done.store(true, Ordering::Relaxed);
            bystander.join().unwrap()
        });
        let charged_ns = fabric.usage().host_cpu_ns - charged_before_ns;
        let spent_ns = cpu_ns(ClockId::ProcessCPUTime) - spent_before_ns - bystander_ns;
        assert!(charged_ns.abs_diff(spent_ns) < spent_ns / 20, "charged {charged_ns} ns of {spent_ns}");
    };
    in_child(&[], || {
        thread::scope(|scope| {
            spawn_named_scoped(scope, "webgpu:0", measure).unwrap();
        });
    });
}

#[test]
fn cache_memory_follows_the_tokens_held() {
    for fabric in variants(FabricKind::Webgpu) {
        let shape = Shape { layers: 4, heads: 4, kv_heads: 4, head_dim: 128, ..SMALL };
        let mut sequences = Sequences::load(&*fabric, &Arc::new(seeded_plan(shape, 1, 0, true).unwrap())).unwrap();
        for positions in [20, 100, 1025] {
            sequences.write_kv(Slot(0), &KvRows::zeroed(&shape, 0..positions)).unwrap();
            let with_cache = fabric.usage().device_bytes;
            sequences.release(Slot(0));
            let needed = u64::from(positions) * shape.kv_bytes_per_position();
            assert!((needed..needed * 21 / 10).contains(&(with_cache - fabric.usage().device_bytes)));
        }
    }
}

#[test]
fn an_embedding_over_one_binding_is_exact() {
    for fabric in variants(FabricKind::Webgpu) {
        let vocabulary = (1 << 19) - 1;
        let plan = Arc::new(seeded_plan(Shape { hidden: 320, vocabulary, ..SMALL }, 1, 0, true).unwrap());
        let rows = rows(0..2, |position| position * (vocabulary as u32 - 1));
        let [expected, actual] =
            [&*reference(), &*fabric].map(|on| Sequences::load(on, &plan).unwrap().step(&rows).unwrap());
        assert_same_bytes(&*fabric, bytemuck::cast_slice(&expected), bytemuck::cast_slice(&actual));
    }
}

#[test]
fn a_cache_over_one_binding_is_exact() {
    for fabric in variants(FabricKind::Webgpu) {
        let shape = Shape { heads: 64, kv_heads: 64, head_dim: 256, ..SMALL };
        let mut cache = KvRows::zeroed(&shape, 0..2050);
        for (index, (key, value)) in cache.keys.iter_mut().zip(&mut cache.values).enumerate() {
            let bits = random::random64(1, index as u64);
            *key = bits as i16 >> 3;
            *value = (bits >> 16) as i16 >> 4;
        }
        assert_attends_alike(&*fabric, shape, &cache);
    }
}

#[test]
fn a_result_over_one_binding_is_exact() {
    for fabric in variants(FabricKind::Webgpu) {
        assert_agrees(&*fabric, &TensorPlan::gemm(int8s(5801, 1), int8s(1, 5803)).unwrap());
    }
}

fn int8s(rows: usize, cols: usize) -> Tensor {
    Tensor::new(vec![rows, cols], Values::Int8(random::int8s(rows as u64, rows * cols))).unwrap()
}

fn assert_agrees(fabric: &dyn Fabric, plan: &TensorPlan<'_>) {
    let [expected, actual] = [&*reference(), fabric].map(|on| run_tensor(on, plan).unwrap());
    assert_same_bytes(fabric, expected.bytes(), actual.bytes());
}

/// Compares the logits of the two tokens after this cache, and the cache's last rows.
fn assert_attends_alike(fabric: &dyn Fabric, shape: Shape, cache: &KvRows) {
    let plan = Arc::new(seeded_plan(shape, 1, 0, true).unwrap());
    let held = cache.positions.end;
    let [expected, actual] = [&*reference(), fabric].map(|on| {
        let mut sequences = Sequences::load(on, &plan).unwrap();
        sequences.write_kv(Slot(0), cache).unwrap();
        (
            sequences.step(&rows(held..held + 2, |_| 1)).unwrap(),
            sequences.read_kv(Slot(0), held - 60..held + 2).unwrap(),
        )
    });
    assert_same_bytes(fabric, bytemuck::cast_slice(&expected.0), bytemuck::cast_slice(&actual.0));
    assert!(expected.1 == actual.1);
}

/// These run again with the other set of kernels.
mod either_set {
    use super::*;

    #[test]
    fn opening_compiles_nothing_and_the_corpus_reaches_every_pipeline() {
        for fabric in open(FabricKind::Webgpu, &Options::default()) {
            assert_eq!((fabric.usage().compilations, fabric.usage().device_bytes), (0, 0));
        }
        for fabric in variants(FabricKind::Webgpu) {
            conform::run(&*fabric).unwrap();
            assert_eq!(fabric.usage().compilations, Shader::ALL.len() as u64);
        }
    }

    /// Rows this short also give the division and the conversion many different sums.
    #[test]
    fn more_workgroups_than_one_dimension_holds() {
        for fabric in variants(FabricKind::Webgpu) {
            let floats = |rows, cols| {
                Tensor::new(vec![rows, cols], Values::Float32(random::floats(1, rows * cols, [-3, 3]))).unwrap()
            };
            assert_agrees(&*fabric, &TensorPlan::softmax(floats(65_539, 3)).unwrap());
            assert_agrees(&*fabric, &TensorPlan::gemm(floats(65_539, 1), floats(1, 3)).unwrap());
            assert_agrees(&*fabric, &TensorPlan::gemm(int8s(1, 2), int8s(2, 4 * 65_539)).unwrap());
        }
    }

    #[test]
    fn the_largest_softmax_sum_is_exact() {
        for fabric in variants(FabricKind::Webgpu) {
            let x = Tensor::new(vec![MAX_SOFTMAX_COLS], Values::Float32(vec![3.0; MAX_SOFTMAX_COLS])).unwrap();
            assert_agrees(&*fabric, &TensorPlan::softmax(&x).unwrap());
        }
    }

    /// Only rows this long give a lane several turns, and have an L1 norm that decides their packing.
    #[test]
    fn the_widest_rows_are_exact() {
        for fabric in variants(FabricKind::Webgpu) {
            for shape in [Shape { hidden: 1 << 14, ..SMALL }, Shape { intermediate: 1 << 16, ..SMALL }] {
                assert_attends_alike(&*fabric, shape, &KvRows::zeroed(&shape, 0..64));
            }
        }
    }

    /// One large key everywhere gives equal, full weights to every head that scores it above zero.
    #[test]
    fn the_largest_attention_sums_are_exact() {
        for fabric in variants(FabricKind::Webgpu) {
            let shape = Shape { kv_heads: 1, ..SMALL };
            let mut cache = KvRows::zeroed(&shape, 0..shape.context as u32 - 2);
            for (index, (key, value)) in cache.keys.iter_mut().zip(&mut cache.values).enumerate() {
                *key = [4096, 0, -4096, 1][index % 4];
                *value = [2048, -2048, 2047, -1][index % 4];
            }
            cache.key_exponents.fill(10);
            cache.value_exponents.fill(12);
            assert_attends_alike(&*fabric, shape, &cache);
        }
    }
}
