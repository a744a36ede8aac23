//! Cards that compute on the CPU, and fail when and how a test says.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use joulemux_engine::{FabricSource, SystemFabrics};
use joulemux_fabrics::{
    Decoder, Fabric, FabricError, FabricInfo, FabricKind, FabricUsage, Kernel, Opener, Unavailable,
};
use joulemux_kernels::Matrix;
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};

/// What a card's CPU clock shows for each call, so that bills depend on no real timing.
pub(crate) const CALL_CPU_NS: u64 = 1_000_000;

/// What a card's CPU clock shows for a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallCost {
    pub(crate) fixed_ns: u64,
    pub(crate) per_value_ns: u64,
}

impl Default for CallCost {
    fn default() -> Self {
        Self { fixed_ns: CALL_CPU_NS, per_value_ns: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The lowest bit of every value of the result.
    FlippedBit,
    /// Every bit of the first value, which makes a float a NaN.
    NotANumber,
    OutOfMemory,
    Lost,
    Panic,
}

/// Shared by all cards, so that a fault meets a job whichever the router picks. A call is a kernel's run or a step.
#[derive(Debug, Default)]
pub(crate) struct Script {
    state: Mutex<ScriptState>,
    resumed: Condvar,
}

#[derive(Debug, Default)]
struct ScriptState {
    calls: u64,
    fault: Option<(Range<u64>, Fault)>,
    is_paused: bool,
    /// How many of the next models find the card full.
    refused_loads: u32,
    /// The least that a call takes.
    delay: Duration,
    /// How many values each call gave.
    call_sizes: Vec<usize>,
    /// The most generations that a step has held.
    widest_step: usize,
}

impl Script {
    /// Has these calls fail, counted from 0 for the next.
    pub(crate) fn fail(&self, calls: Range<u64>, fault: Fault) {
        let mut state = self.state.lock().unwrap();
        state.fault = Some((state.calls + calls.start..state.calls.saturating_add(calls.end), fault));
    }

    pub(crate) fn fail_from_now(&self, fault: Fault) {
        self.fail(0..u64::MAX, fault);
    }

    pub(crate) fn repair(&self) {
        self.state.lock().unwrap().fault = None;
    }

    /// Has calls wait until [`Self::resume`].
    pub(crate) fn refuse_loads(&self, count: u32) {
        self.state.lock().unwrap().refused_loads = count;
    }

    pub(crate) fn pause(&self) {
        self.state.lock().unwrap().is_paused = true;
    }

    pub(crate) fn resume(&self) {
        self.state.lock().unwrap().is_paused = false;
        self.resumed.notify_all();
    }

    pub(crate) fn set_delay(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    /// Those of the calls since this was last asked.
    pub(crate) fn take_call_sizes(&self) -> Vec<usize> {
        std::mem::take(&mut self.state.lock().unwrap().call_sizes)
    }

    pub(crate) fn calls(&self) -> u64 {
        self.state.lock().unwrap().calls
    }

    pub(crate) fn widest_step(&self) -> usize {
        self.state.lock().unwrap().widest_step
    }

    fn call<T: bytemuck::Pod>(
        &self,
        out: &mut [T],
        compute: impl FnOnce(&mut [T]) -> Result<(), FabricError>,
    ) -> Result<(), FabricError> {
        let mut state = self.resumed.wait_while(self.state.lock().unwrap(), |state| state.is_paused).unwrap();
        let fault = state.fault.clone().filter(|(calls, _)| calls.contains(&state.calls));
        state.calls += 1;
        state.call_sizes.push(out.len());
        let delay = state.delay;
        drop(state);
        thread::sleep(delay);
        compute(out)?;
        let words: &mut [u32] = bytemuck::cast_slice_mut(out);
        match fault.map(|(_, fault)| fault) {
            None => {}
            Some(Fault::FlippedBit) => words.iter_mut().for_each(|word| *word ^= 1),
            Some(Fault::NotANumber) => words[0] = u32::MAX,
            Some(Fault::OutOfMemory) => return Err(FabricError::OutOfMemory("by the script".into())),
            Some(Fault::Lost) => return Err(FabricError::Lost("by the script".into())),
            Some(Fault::Panic) => panic!("by the script"),
        }
        Ok(())
    }
}

/// The host's own fabrics, and `cards` of kind `cuda`.
#[derive(Debug)]
pub(crate) struct ScriptedFabrics {
    pub(crate) cards: Vec<CallCost>,
    pub(crate) script: Arc<Script>,
}

impl FabricSource for ScriptedFabrics {
    fn discover(&self, kind: FabricKind) -> Result<Vec<Opener>, Unavailable> {
        match kind {
            FabricKind::Reference | FabricKind::Cpu => one_thread().discover(kind),
            FabricKind::Cuda => Ok(self
                .cards
                .iter()
                .enumerate()
                .map(|(index, &cost)| card(index, cost, Arc::clone(&self.script)))
                .collect()),
            FabricKind::Webgpu => Err(Unavailable { reason: "the script has none".into(), fix: String::new() }),
        }
    }
}

fn one_thread() -> SystemFabrics {
    SystemFabrics { threads: 1.try_into().ok(), isa: None }
}

fn card(index: usize, cost: CallCost, script: Arc<Script>) -> Opener {
    Box::new(move || {
        let cpu = one_thread().discover(FabricKind::Cpu)?.remove(0)()?;
        let info = FabricInfo { device: format!("scripted card {index}"), ..cpu.info().clone() };
        Ok(Box::new(ScriptedCard { cpu, info, calls: CardCalls { script, cost, cpu_ns: Arc::default() } }))
    })
}

struct ScriptedCard {
    cpu: Box<dyn Fabric>,
    info: FabricInfo,
    calls: CardCalls,
}

/// One card's way to the script, and its CPU clock.
#[derive(Clone)]
struct CardCalls {
    script: Arc<Script>,
    cost: CallCost,
    cpu_ns: Arc<AtomicU64>,
}

impl CardCalls {
    fn call<T: bytemuck::Pod>(
        &self,
        out: &mut [T],
        compute: impl FnOnce(&mut [T]) -> Result<(), FabricError>,
    ) -> Result<(), FabricError> {
        self.cpu_ns.fetch_add(self.cost.fixed_ns + self.cost.per_value_ns * out.len() as u64, SeqCst);
        self.script.call(out, compute)
    }
}

struct Scripted<T>(T, CardCalls);

impl ScriptedCard {
    fn scripted<T>(&self, sound: T) -> Box<Scripted<T>> {
        Box::new(Scripted(sound, self.calls.clone()))
    }
}

impl Fabric for ScriptedCard {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage { host_cpu_ns: self.calls.cpu_ns.load(SeqCst), ..FabricUsage::default() }
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        Ok(self.scripted(self.cpu.gemm_i8(b)?))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(self.scripted(self.cpu.gemm_f32(b)?))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(self.scripted(self.cpu.softmax(cols)?))
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        let mut state = self.calls.script.state.lock().unwrap();
        if state.refused_loads > 0 {
            state.refused_loads -= 1;
            return Err(FabricError::OutOfMemory("by the script".into()));
        }
        drop(state);
        Ok(self.scripted(self.cpu.decoder(plan)?))
    }
}

impl<Input, Output: bytemuck::Pod> Kernel<Input, Output> for Scripted<Box<dyn Kernel<Input, Output>>> {
    fn run(&mut self, rows: &[Input], out: &mut [Output]) -> Result<(), FabricError> {
        self.1.call(out, |out| self.0.run(rows, out))
    }
}

impl Decoder for Scripted<Box<dyn Decoder>> {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        let generations = rows.chunk_by(|row, next| row.slot == next.slot).count();
        let mut state = self.1.script.state.lock().unwrap();
        state.widest_step = state.widest_step.max(generations);
        drop(state);
        // A wrong card gives wrong logits, and flags that are in order.
        let mut sound = vec![0; out.len()];
        let (logits, flags) = out.split_at_mut(out.len() - rows.len());
        self.1.call(logits, |logits| {
            self.0.step(rows, &mut sound)?;
            logits.copy_from_slice(&sound[..logits.len()]);
            flags.copy_from_slice(&sound[logits.len()..]);
            Ok(())
        })
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        self.0.read_kv(slot, positions)
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        self.0.write_kv(slot, rows)
    }

    fn release(&mut self, slot: Slot) {
        self.0.release(slot);
    }
}
