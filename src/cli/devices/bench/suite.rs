//! What is benchmarked, and how its throughput is counted.

use joulemux_protocol::{BenchMode, Benchmark};

const GEMM_SIDES: [usize; 4] = [16, 128, 512, 2048];
const SOFTMAX_SIDES: [usize; 3] = [16, 256, 2048];
/// With their weights in millions, which is what a model's size is plotted by.
const MODELS: [(&str, f64); 2] = [("synthetic:tiny", 0.33), ("synthetic:135m", 135.0)];

pub(super) struct BenchCase {
    pub(super) benchmark: Benchmark,
    pub(super) mode: BenchMode,
    pub(super) operation: &'static str,
    pub(super) size: String,
    /// The size as one number, in `scale_unit`.
    pub(super) scale: f64,
    pub(super) scale_unit: &'static str,
    /// One run's work in the numerator of `rate_unit`. A model's is its tokens.
    pub(super) work: Option<f64>,
    pub(super) rate_unit: &'static str,
}

impl BenchCase {
    pub(super) fn new(benchmark: Benchmark, mode: BenchMode) -> Self {
        let (operation, rate_unit, sizes, billions_per_unit): (_, _, &[usize], _) = match &benchmark {
            Benchmark::GemmI8(sizes) => ("gemm int8", "GOP/s", sizes, 2e-9),
            Benchmark::GemmF32(sizes) => ("gemm float32", "GFLOP/s", sizes, 2e-9),
            Benchmark::Softmax(sizes) => ("softmax", "G values/s", sizes, 1e-9),
            Benchmark::Decode(model) => return Self::of_model("decode", model.clone(), benchmark),
            Benchmark::Prefill(model) => return Self::of_model("prefill", model.clone(), benchmark),
        };
        let product: f64 = sizes.iter().map(|&size| size as f64).product();
        let size = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let scale = product.powf(1.0 / sizes.len() as f64);
        let work = Some(product * billions_per_unit);
        Self { benchmark, mode, operation, size, scale, scale_unit: "a side", work, rate_unit }
    }

    fn of_model(operation: &'static str, size: String, benchmark: Benchmark) -> Self {
        let scale = MODELS.iter().find(|(name, _)| *name == size).map_or(1.0, |(_, millions)| *millions);
        Self {
            benchmark,
            mode: BenchMode::Job,
            operation,
            size,
            scale,
            scale_unit: "million weights",
            work: None,
            rate_unit: "tokens/s",
        }
    }
}

pub(super) fn model_cases(model: &str) -> [BenchCase; 2] {
    [Benchmark::Decode(model.into()), Benchmark::Prefill(model.into())].map(|step| BenchCase::new(step, BenchMode::Job))
}

/// Each operation's sizes together, the smallest first.
pub(super) fn whole() -> Vec<BenchCase> {
    let gemms =
        [Benchmark::GemmI8, Benchmark::GemmF32].into_iter().flat_map(|gemm| GEMM_SIDES.map(|side| gemm([side; 3])));
    let softmaxes = SOFTMAX_SIDES.map(|side| Benchmark::Softmax([side; 2]));
    let steps =
        [Benchmark::Decode, Benchmark::Prefill].into_iter().flat_map(|step| MODELS.map(|(name, _)| step(name.into())));
    gemms.chain(softmaxes).chain(steps).map(|benchmark| BenchCase::new(benchmark, BenchMode::Job)).collect()
}
