//! The work that arrives. The router sees one size per task, as in the engine, while the devices
//! also care about its shape.

use joulemux_scheduler::{Item, Operation, Work};

use crate::random::Random;

/// The most rows in one step.
const CHUNK_ROWS: u64 = 128;

/// One submission to a device.
#[derive(Clone, Copy)]
pub(crate) struct Submission {
    pub(crate) work: Work,
    pub(crate) float_macs: f64,
    pub(crate) int_macs: f64,
    /// Read from the device's own memory.
    pub(crate) memory_bytes: f64,
    /// Sent between the host and a GPU.
    pub(crate) link_bytes: f64,
    pub(crate) launches: f64,
}

impl Submission {
    fn moving(operation: Operation, size: f64, bytes: f64) -> Self {
        let work = Work { operation, size: size as u64 };
        Self { work, float_macs: 0.0, int_macs: 0.0, memory_bytes: bytes, link_bytes: bytes, launches: 1.0 }
    }

    pub(crate) fn gemm(operation: Operation, [m, k, n]: [f64; 3]) -> Self {
        let macs = m * k * n;
        let inputs = m * k + k * n;
        let outputs = m * n;
        let moving =
            |input_bytes| Self::moving(operation, macs + 32.0 * (inputs + outputs), input_bytes + 4.0 * outputs);
        match operation {
            Operation::GemmI8 => Self { int_macs: macs, ..moving(inputs) },
            _ => Self { float_macs: macs, ..moving(4.0 * inputs) },
        }
    }

    pub(crate) fn softmax(values: f64) -> Self {
        Self { float_macs: 20.0 * values, ..Self::moving(Operation::Softmax, values, 8.0 * values) }
    }
}

/// Tasks, and how often each is needed.
pub(crate) type Submissions = Vec<(Submission, u64)>;

pub(crate) fn items(tasks: &[(Submission, u64)]) -> Vec<Item> {
    tasks.iter().map(|&(task, count)| Item::times(task.work, count)).collect()
}

#[derive(Clone, Copy)]
pub(crate) struct ModelSize {
    pub(crate) weights: f64,
    pub(crate) layers: f64,
    pub(crate) hidden: f64,
}

pub(crate) const MODELS: [ModelSize; 2] = [
    ModelSize { weights: 135e6, layers: 30.0, hidden: 576.0 },
    ModelSize { weights: 1.2e9, layers: 16.0, hidden: 2048.0 },
];

impl ModelSize {
    pub(crate) fn load(self) -> Submission {
        Submission::moving(Operation::LoadWeights, self.weights, self.weights)
    }

    pub(crate) fn move_kv(self, positions: u64) -> Submission {
        let bytes = self.layers * self.hidden * positions as f64;
        Submission::moving(Operation::MoveKv, bytes, bytes)
    }

    pub(crate) fn step(self, position: u64, rows: u64) -> Submission {
        let kv_bytes = self.move_kv(position + rows / 2).memory_bytes;
        let macs = rows as f64 * (self.weights + 2.0 * kv_bytes);
        let operation = if rows == 1 { Operation::Decode } else { Operation::Prefill };
        Submission {
            // An int16 activation takes two int8 multiplies.
            int_macs: 2.0 * macs,
            link_bytes: 64.0 * self.hidden,
            launches: 7.0 * self.layers,
            ..Submission::moving(operation, macs, self.weights + kv_bytes)
        }
    }

    pub(crate) fn prefill(self, tokens: u64) -> Submissions {
        let chunk = |first| (self.step(first, (tokens - first).min(CHUNK_ROWS)), 1);
        (0..tokens).step_by(CHUNK_ROWS as usize).map(chunk).collect()
    }

    pub(crate) fn decode(self, position: u64, steps: u64) -> (Submission, u64) {
        (self.step(position + steps / 2, 1), steps)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GenerationSize {
    /// An index into `MODELS`.
    pub(crate) model: usize,
    pub(crate) prompt: u64,
    /// The steps after the prefill that the router is told of, and those that happen.
    pub(crate) max_steps: u64,
    pub(crate) steps: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum SimulatedJob {
    Kernel(Submission),
    Generation(GenerationSize),
}

impl SimulatedJob {
    /// The same mix goes to every machine.
    pub(crate) fn random(random: &mut Random) -> Self {
        if random.one_in(400) {
            let max_steps = random.log_uniform(4.0, 128.0) as u64;
            let steps = if random.one_in(3) { 1 + random.bits() % max_steps } else { max_steps };
            let model = usize::from(random.one_in(4));
            let prompt = random.log_uniform(8.0, 1024.0) as u64;
            return Self::Generation(GenerationSize { model, prompt, max_steps, steps });
        }
        let side = random.log_uniform(8.0, 2048.0);
        let shape = [(); 3].map(|()| random.log_uniform(side / 2.0, side * 2.0));
        Self::Kernel(match random.bits() % 3 {
            0 => Submission::gemm(Operation::GemmI8, shape),
            1 => Submission::gemm(Operation::GemmF32, shape),
            _ => Submission::softmax(random.log_uniform(1e3, 3e7)),
        })
    }
}

/// What the engine's calibration runs: square kernels, and models far smaller than those served.
pub(crate) fn calibration_tasks() -> Vec<Submission> {
    let gemms = [4.0, 32.0, 128.0, 256.0, 512.0, 1024.0, 2048.0]
        .map(|side| [Operation::GemmI8, Operation::GemmF32].map(|operation| Submission::gemm(operation, [side; 3])));
    let softmaxes = [4.0, 64.0, 256.0, 1024.0, 2048.0].map(|side| Submission::softmax(side * side));
    let steps = [(64.0, 1.0), (256.0, 4.0), (512.0, 6.0), (1024.0, 6.0)].map(|(hidden, layers)| {
        let model = ModelSize { weights: (8.5 * layers + 8.0) * hidden * hidden, layers, hidden };
        [model.step(0, 1), model.step(0, 32), model.load(), model.move_kv(32)]
    });
    [gemms.as_flattened(), &softmaxes, steps.as_flattened()].concat()
}
