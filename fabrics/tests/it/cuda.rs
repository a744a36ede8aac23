//! What only the `cuda` fabric must do. Most of it needs the simulator in `tools/cuda-sim`.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use joulemux_fabrics::{
    Fabric, FabricError, FabricKind, Options, RunError, Sequences, Silicon, Unavailable, conform, discover, run_tensor,
};
use joulemux_kernels::conformance::{DecodeCase, DecodeStep, Input};
use joulemux_kernels::cuda::RowMap;
use joulemux_kernels::decode::{SeededLayers, Shape, Slot};
use joulemux_kernels::{Matrix, Tensor, TensorPlan, Values, random};

use crate::support::{assert_same_bytes, open, reference, skip};

const IS_CHILD: &str = "JOULEMUX_TEST_CHILD";

/// Runs the calling test again in a process of its own, where it calls `check`.
fn in_child(variables: impl IntoIterator<Item = (String, String)>, check: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        return check();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1");
    let output = child.envs(variables).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed") && !text.contains("panicked"), "{text}");
}

fn has_simulator() -> bool {
    let fabrics = open(FabricKind::Cuda, &Options::default());
    let simulated = fabrics.iter().any(|fabric| fabric.info().device.starts_with("Simulated"));
    if !simulated && !fabrics.is_empty() {
        skip("cuda-sim", "this test needs the CUDA simulator, not a GPU");
    }
    simulated
}

/// The simulator reads its options, such as `CC=6.1`, once, and its faults last as long as the process.
fn on_simulator(options: &str, check: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() || has_simulator() {
        // `the_ptx_is_what_the_source_compiles_to_and_spills_nothing` has ptxas judge each architecture.
        let options = ["PTXAS="].into_iter().chain(options.split(' ')).map(|option| option.split_once('=').unwrap());
        in_child(options.map(|(name, value)| (format!("CUDASIM_{name}"), value.to_owned())), check);
    }
}

fn first_device() -> Result<Box<dyn Fabric>, Unavailable> {
    discover(FabricKind::Cuda, &Options::default())?.remove(0)()
}

fn on_each_device(check: impl Fn(&dyn Fabric)) {
    open(FabricKind::Cuda, &Options::default()).iter().for_each(|fabric| check(&**fabric));
}

#[track_caller]
fn assert_unavailable(reason: &str, fix: &str) {
    let unavailable = first_device().map(drop).unwrap_err();
    assert!(unavailable.reason.contains(reason) && unavailable.fix.contains(fix), "{unavailable:?}");
}

fn int8s(rows: usize, cols: usize) -> Tensor {
    Tensor::new(vec![rows, cols], Values::Int8(random::int8s(rows as u64, rows * cols))).unwrap()
}

fn floats(rows: usize, cols: usize) -> Tensor {
    Tensor::new(vec![rows, cols], Values::Float32(random::floats(rows as u64, rows * cols, [-3, 3]))).unwrap()
}

fn model(shape: Shape, steps: Vec<DecodeStep>) -> DecodeCase {
    DecodeCase { shape, seed: 1, spread_bits: 3, tied_head: true, layers: SeededLayers::default(), steps }
}

const SMALL: Shape = Shape {
    layers: 1,
    hidden: 64,
    intermediate: 64,
    heads: 2,
    kv_heads: 1,
    head_dim: 32,
    vocabulary: 21,
    context: 4096,
    wide_keys: false,
};

/// Fails with the fabric's error, and panics on a wrong result.
fn compare(fabric: &dyn Fabric, plan: &TensorPlan<'_>) -> Result<(), RunError> {
    let actual = run_tensor(fabric, plan)?;
    assert_same_bytes(fabric, run_tensor(&*reference(), plan).unwrap().bytes(), actual.bytes());
    Ok(())
}

/// One launch packs the weight, and a second multiplies.
fn gemm(fabric: &dyn Fabric, k: usize, n: usize) -> Result<(), RunError> {
    compare(fabric, &TensorPlan::gemm(int8s(2, k), int8s(k, n)).unwrap())
}

fn compare_decode(fabric: &dyn Fabric, shape: Shape, steps: Vec<DecodeStep>) -> Result<(), RunError> {
    let input = Input::Decode(model(shape, steps));
    let actual = conform::output(fabric, &input)?;
    assert_same_bytes(fabric, &conform::output(&*reference(), &input).unwrap(), &actual);
    Ok(())
}

fn decode_one_token(fabric: &dyn Fabric) -> Result<(), RunError> {
    compare_decode(fabric, SMALL, vec![DecodeStep::Run(vec![(0, 0, 1, 1)])])
}

/// Runs `check` where the folder that `fill` prepares is the only one on the library path.
fn with_libraries(name: &str, fill: impl FnOnce(&Path), check: impl FnOnce()) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder).unwrap();
    if env::var_os(IS_CHILD).is_none() {
        fill(&folder);
    }
    in_child([("LD_LIBRARY_PATH".into(), folder.display().to_string())], check);
}

#[test]
fn no_driver_is_a_reason_and_not_a_panic() {
    let installed = Command::new("/sbin/ldconfig").arg("-p").output();
    if installed.is_ok_and(|list| String::from_utf8_lossy(&list.stdout).contains("libcuda.so")) {
        return skip("no-driver", "an NVIDIA driver is installed");
    }
    with_libraries("no-driver", |_| (), || assert_unavailable("no NVIDIA driver", "install"));
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_missing_symbol_is_a_reason_and_not_a_panic() {
    let libc_as_driver = |folder: &Path| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let libc = maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
        let _ = fs::remove_file(folder.join("libcuda.so"));
        std::os::unix::fs::symlink(libc, folder.join("libcuda.so")).unwrap();
    };
    with_libraries("empty-driver", libc_as_driver, || assert_unavailable("has no cuDriverGetVersion", "550"));
}

#[test]
fn no_device_is_a_reason() {
    on_simulator("DEVICES=0", || assert_unavailable("finds no GPU", "nvidia-smi"));
}

#[test]
fn a_driver_older_than_the_ptx_is_a_reason() {
    on_simulator("DRIVER_VERSION=12030", || assert_unavailable("CUDA 12.3, but the kernels need CUDA 12.4", "550"));
}

#[test]
fn a_device_without_dp4a_is_a_reason() {
    on_simulator("CC=6.0", || assert_unavailable("6.0, but the kernels need 6.1", "newer GPU"));
}

#[test]
fn one_thread_drives_two_devices_and_loses_only_one() {
    on_simulator("DEVICES=2 FAULT_DEVICE=1 LOST_AFTER=2", || {
        let fabrics = open(FabricKind::Cuda, &Options::default());
        let [first, second] = [0, 1].map(|index| match fabrics[index].info().silicon.clone() {
            Silicon::Gpu { uuid: Some(uuid), pci_address: Some(address), integrated: false } => (uuid, address),
            other => panic!("{other:?}"),
        });
        assert!(first.0 != second.0 && first.1 != second.1, "{first:?} and {second:?}");
        assert!(first.1.starts_with("0000:") && first.1.ends_with(":00.0"), "{first:?}");
        let works = [0, 1, 0, 1, 0].map(|index| gemm(&*fabrics[index], 16, 16).is_ok());
        assert_eq!(works, [true, true, true, false, true]);
    });
}

#[test]
fn a_lost_device_gives_no_output() {
    on_simulator("LOST_AFTER=1", || {
        let fabric = first_device().unwrap();
        let mut kernel = fabric.softmax(2).unwrap();
        let mut out = [0.0; 2];
        kernel.run(&[1.0, 1.0], &mut out).unwrap();
        assert_eq!(out, [0.5; 2]);
        // The first result still lies in the mapped memory that this one would be read from.
        let mut out = [7.0; 2];
        assert!(matches!(kernel.run(&[1.0, 1.0], &mut out), Err(FabricError::Lost(_))));
        assert_eq!(out, [7.0; 2]);
        for result in [gemm(&*fabric, 16, 16), decode_one_token(&*fabric)] {
            assert!(matches!(result, Err(RunError::Fabric(FabricError::Lost(_)))), "{result:?}");
        }
    });
}

#[test]
fn a_device_lost_in_a_step_without_logits_fails_that_step() {
    on_simulator("LOST_AFTER=5", || {
        let result = compare_decode(&*first_device().unwrap(), SMALL, vec![DecodeStep::Run(vec![(0, 0, 3, 0)])]);
        assert!(matches!(result, Err(RunError::Fabric(FabricError::Lost(_)))), "{result:?}");
    });
}

#[test]
fn a_failed_launch_harms_nothing() {
    on_simulator("FAIL_LAUNCH=4", || {
        let fabric = first_device().unwrap();
        gemm(&*fabric, 16, 16).unwrap();
        let settled_bytes = fabric.usage().device_bytes;
        let expected = FabricError::Driver("cuLaunchKernel gave CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES".into());
        assert_eq!(gemm(&*fabric, 16, 16), Err(expected.into()));
        gemm(&*fabric, 16, 16).unwrap();
        assert_eq!(fabric.usage().device_bytes, settled_bytes);
    });
}

#[test]
fn a_failed_graph_launch_harms_nothing() {
    on_simulator("FAIL_LAUNCH=3", || {
        let fabric = first_device().unwrap();
        let case = model(SMALL, Vec::new());
        let plan = Arc::new(case.plan().unwrap());
        let rows = case.rows(&[(0, 0, 2, 1)]);
        let mut sequences = Sequences::load(&*fabric, &plan).unwrap();
        let expected = FabricError::Driver("cuGraphLaunch gave CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES".into());
        assert_eq!(sequences.step(&rows), Err(expected.into()));
        assert_eq!(sequences.step(&rows).unwrap(), Sequences::load(&*reference(), &plan).unwrap().step(&rows).unwrap());
    });
}

#[test]
fn out_of_memory_returns_every_buffer_and_smaller_work_still_runs() {
    on_simulator("OOM_ABOVE=1000000", || {
        let fabric = first_device().unwrap();
        // This weight fits once, but not beside its packed copy.
        let a = int8s(1, 1024);
        let b = int8s(1024, 600);
        for _ in 0..1000 {
            let result = run_tensor(&*fabric, &TensorPlan::gemm(&a, &b).unwrap());
            assert!(matches!(result, Err(RunError::Fabric(FabricError::OutOfMemory(_)))), "{result:?}");
            assert!(fabric.usage().device_bytes < 700_000);
        }
        // This one fits only if the idle buffer of the last is given up.
        gemm(&*fabric, 1024, 400).unwrap();
        let result = compare_decode(&*fabric, Shape { vocabulary: 20_000, ..SMALL }, Vec::new());
        assert!(matches!(result, Err(RunError::Fabric(FabricError::OutOfMemory(_)))), "{result:?}");
        assert_eq!(fabric.usage().device_bytes, 0);
    });
}

#[test]
fn timing_on_the_device_gives_the_result_of_a_run() {
    on_each_device(|fabric| {
        // These rows are padded in scratch memory.
        let a = random::int8s(1, 9 * 21);
        let b = random::int8s(2, 21 * 5);
        let [mut host, mut device] = [&*reference(), fabric].map(|on| on.gemm_i8(Matrix::new(&b, 5)).unwrap());
        let mut expected = [0; 45];
        let mut actual = [0; 45];
        assert_eq!(host.time_on_device(&a, &mut expected, 2), Ok(None));
        host.run(&a, &mut expected).unwrap();
        assert!(device.time_on_device(&a, &mut actual, 2).unwrap().is_some());
        assert_eq!(actual, expected);
    });
}

/// The simulator stretches each kernel, so this bound holds on any host.
#[test]
fn the_device_time_covers_every_repeat() {
    on_simulator("MIN_KERNEL_US=20000", || {
        let mut kernel = first_device().unwrap().softmax(2).unwrap();
        let elapsed = kernel.time_on_device(&[1.0; 2], &mut [0.0; 2], 5).unwrap().unwrap();
        assert!(elapsed.as_millis() >= 99, "{elapsed:?}");
    });
}

#[test]
fn a_device_lost_while_it_is_timed_gives_no_time() {
    on_simulator("LOST_AFTER=3", || {
        let mut kernel = first_device().unwrap().softmax(2).unwrap();
        let mut out = [7.0; 2];
        assert!(matches!(kernel.time_on_device(&[1.0; 2], &mut out, 3), Err(FabricError::Lost(_))));
        assert_eq!(out, [7.0; 2]);
    });
}

#[test]
fn a_flipped_bit_refuses_the_fabric() {
    on_simulator("FLIP_FROM=1", || {
        let outcomes = conform::run(&*first_device().unwrap()).unwrap();
        for kind in ["int8", "f32", "softmax", "decode"] {
            assert!(outcomes.iter().any(|outcome| outcome.name.starts_with(kind) && outcome.refuses()), "{kind}");
        }
    });
}

fn passes_the_corpus() {
    let outcomes = conform::run(&*first_device().unwrap()).unwrap();
    assert_eq!(outcomes.iter().find(|outcome| outcome.refuses()), None);
}

#[test]
fn tensor_cores_pass_the_corpus_in_reverse_order_on_the_oldest_driver() {
    on_simulator("CC=8.0 ORDER=reverse DRIVER_VERSION=12040", passes_the_corpus);
}

#[test]
fn tensor_cores_pass_the_corpus_in_random_order() {
    on_simulator("CC=9.0 ORDER=random", passes_the_corpus);
}

#[test]
fn dp4a_passes_the_corpus_in_random_order() {
    on_simulator("CC=6.1 ORDER=random", || {
        passes_the_corpus();
        more_than_a_band_of_tiles(&*first_device().unwrap());
    });
}

/// Blocks walk the tiles in bands of eight rows of them.
fn more_than_a_band_of_tiles(fabric: &dyn Fabric) {
    for (m, k, n) in [(1160, 200, 131), (290, 1030, 35)] {
        compare(fabric, &TensorPlan::gemm(int8s(m, k), int8s(k, n)).unwrap()).unwrap();
    }
    compare(fabric, &TensorPlan::gemm(floats(1160, 19), floats(19, 132)).unwrap()).unwrap();
}

#[test]
fn tall_products_are_exact() {
    on_each_device(more_than_a_band_of_tiles);
}

#[test]
fn softmax_is_exact_on_each_side_of_its_kernels_limits() {
    on_each_device(|fabric| {
        for (rows, cols) in [(70_000, 1), (5, 256), (3, 8192), (3, 8193), (2, 1 << 19)] {
            compare(fabric, &TensorPlan::softmax(floats(rows, cols)).unwrap()).unwrap();
        }
    });
}

#[test]
fn a_job_of_several_pieces_is_exact_and_the_pool_stays_bounded() {
    on_each_device(|fabric| {
        let k = 1 << 16;
        let rows = RowMap::GemmI8 { k, n: 1 }.piece_rows() + 3;
        let values = random::int8s(1, k + 1).repeat(rows)[..rows * k].to_vec();
        let a = Tensor::new(vec![rows, k], Values::Int8(values)).unwrap();
        compare(fabric, &TensorPlan::gemm(a, int8s(k, 1)).unwrap()).unwrap();
        for mebibytes in [50, 60, 70] {
            let weight = vec![0.0; mebibytes << 18];
            fabric.gemm_f32(Matrix::new(&weight, 4)).unwrap();
            assert!(fabric.usage().device_bytes <= 256 << 20);
        }
    });
}

#[test]
fn rows_wider_than_a_block_are_exact() {
    on_each_device(|fabric| {
        for shape in [Shape { hidden: 1 << 14, ..SMALL }, Shape { intermediate: 8256, ..SMALL }] {
            compare_decode(fabric, shape, vec![DecodeStep::Run(vec![(0, 0, 2, 1)])]).unwrap();
        }
    });
}

/// More pages than attention has splits, beside a sequence with fewer.
#[test]
fn a_long_cache_is_exact_and_takes_memory_as_it_grows() {
    on_each_device(|fabric| {
        let case = model(Shape { layers: 2, ..SMALL }, Vec::new());
        let plan = Arc::new(case.plan().unwrap());
        let [mut expected, mut actual] = [&*reference(), fabric].map(|fabric| Sequences::load(fabric, &plan).unwrap());
        let empty_bytes = fabric.usage().device_bytes;
        for first in (0..2200).step_by(100) {
            expected.step(&case.rows(&[(0, first, 100, 0)])).unwrap();
            actual.write_kv(Slot(0), &expected.read_kv(Slot(0), first..first + 100).unwrap()).unwrap();
            let needed_bytes = u64::from(first + 100) * case.shape.kv_bytes_per_position();
            assert!((needed_bytes..2 * needed_bytes).contains(&(fabric.usage().device_bytes - empty_bytes)));
        }
        for runs in [&[(0, 2200, 1, 1)][..], &[(1, 0, 2, 1), (0, 2201, 1, 1)], &[(0, 190, 3, 3)]] {
            assert_eq!(actual.step(&case.rows(runs)).unwrap(), expected.step(&case.rows(runs)).unwrap());
        }
    });
}

#[test]
fn steps_of_more_shapes_than_there_are_graphs_are_exact() {
    on_each_device(|fabric| {
        let shapes = (1..9).flat_map(|rows| (0..=rows).map(move |logits| DecodeStep::Run(vec![(0, 0, rows, logits)])));
        compare_decode(fabric, SMALL, shapes.clone().chain(shapes.rev()).collect()).unwrap();
    });
}

#[test]
fn the_ptx_is_what_the_source_compiles_to_and_spills_nothing() {
    if has_simulator() {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/build_ptx.py");
        let output = Command::new("python3").args([script, "--check"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
