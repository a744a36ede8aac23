//! Runs a GEMM or a softmax.

use std::rc::Rc;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use joulemux_kernels::cuda::{Launch, RowBuffers, RowMap};

use super::pool::Buffer;
use super::transfer::MAX_MAPPED_BYTES;
use super::{Device, timer};
use crate::{FabricError, Kernel};

pub(super) struct RowKernel {
    device: Rc<Device>,
    map: RowMap,
    weight: Option<Buffer>,
}

/// As many rows as are launched at once.
struct RowBatch<'a> {
    rows: usize,
    input: &'a [u8],
    out: &'a mut [u8],
}

/// A batch on the device, whose launches can be repeated.
struct ResidentBatch {
    launches: Vec<Launch>,
    output: Buffer,
    _input: Buffer,
    _scratch: Option<Buffer>,
}

impl RowKernel {
    /// A softmax has an empty `weight`.
    pub(super) fn new(device: &Rc<Device>, map: RowMap, weight: &[u8]) -> Result<Self, FabricError> {
        let weight = if weight.is_empty() { None } else { Some(pack_weight(device, map, weight)?) };
        Ok(Self { device: Rc::clone(device), map, weight })
    }

    fn batches<'a>(&self, input: &'a [u8], out: &'a mut [u8]) -> impl Iterator<Item = RowBatch<'a>> {
        let (input_bytes, output_bytes) = self.map.row_bytes();
        let row_count = input.len() / input_bytes;
        // Kernels trust these sizes, and some write to the host's memory.
        assert_eq!((input.len(), out.len()), (row_count * input_bytes, row_count * output_bytes), "not whole rows");
        let batch_rows = self.map.piece_rows();
        let batches = input.chunks(batch_rows * input_bytes).zip(out.chunks_mut(batch_rows * output_bytes));
        batches.map(move |(input, out)| RowBatch { rows: input.len() / input_bytes, input, out })
    }

    fn run_batch(&self, RowBatch { rows, input, out }: RowBatch<'_>) -> Result<(), FabricError> {
        let Device { code, pool, transfers, .. } = &*self.device;
        let scratch = self.take_scratch(rows)?;
        let output = if out.len() > MAX_MAPPED_BYTES { Some(pool.take(out.len())?) } else { None };
        let must_copy_input = input.len() > MAX_MAPPED_BYTES || !self.map.reads_input_once();
        let input_copy = if must_copy_input { Some(pool.take(input.len())?) } else { None };

        let buffers = RowBuffers {
            weight: self.weight.as_ref().map_or(0, Buffer::address),
            input: match &input_copy {
                Some(copy) => {
                    transfers.upload(copy.address(), input)?;
                    copy.address()
                }
                None => transfers.map_input(input)?,
            },
            scratch: scratch.as_ref().map_or(0, Buffer::address),
            output: output.as_ref().map_or(transfers.mapped_output(), Buffer::address),
        };
        code.launch(&self.map.launches(rows, buffers))?;
        match output {
            Some(output) => transfers.download(output.address(), out),
            None => transfers.read_mapped_output(out),
        }
    }

    fn take_scratch(&self, rows: usize) -> Result<Option<Buffer>, FabricError> {
        match self.map.scratch_bytes(rows) {
            0 => Ok(None),
            size_bytes => Ok(Some(self.device.pool.take(size_bytes)?)),
        }
    }

    fn make_resident(&self, batch: &RowBatch<'_>) -> Result<ResidentBatch, FabricError> {
        let Device { pool, transfers, .. } = &*self.device;
        let input = pool.take(batch.input.len())?;
        let output = pool.take(batch.out.len())?;
        transfers.upload(input.address(), batch.input)?;
        // A pooled buffer may hold an earlier run's result, which must not pass for this one's.
        transfers.upload(output.address(), batch.out)?;
        let scratch = self.take_scratch(batch.rows)?;
        let buffers = RowBuffers {
            weight: self.weight.as_ref().map_or(0, Buffer::address),
            input: input.address(),
            scratch: scratch.as_ref().map_or(0, Buffer::address),
            output: output.address(),
        };
        let launches = self.map.launches(batch.rows, buffers);
        Ok(ResidentBatch { launches, output, _input: input, _scratch: scratch })
    }
}

fn pack_weight(device: &Device, map: RowMap, weight: &[u8]) -> Result<Buffer, FabricError> {
    let raw = device.pool.take(weight.len())?;
    device.transfers.upload(raw.address(), weight)?;
    let Some(packed_bytes) = map.packed_weight_bytes() else { return Ok(raw) };
    let packed = device.pool.take(packed_bytes)?;
    device.code.launch(map.pack_weight(raw.address(), packed.address()).as_slice())?;
    Ok(packed)
}

impl<Input: Pod, Output: Pod> Kernel<Input, Output> for RowKernel {
    fn run(&mut self, rows: &[Input], out: &mut [Output]) -> Result<(), FabricError> {
        for batch in self.batches(cast_slice(rows), cast_slice_mut(out)) {
            self.run_batch(batch)?;
        }
        Ok(())
    }

    /// All batches are resident together, so that a repeat finds no more in the caches than a whole job would leave.
    fn time_on_device(
        &mut self,
        rows: &[Input],
        out: &mut [Output],
        repeats: u32,
    ) -> Result<Option<Duration>, FabricError> {
        let Device { context, code, transfers, .. } = &*self.device;
        let batches: Vec<_> = self.batches(cast_slice(rows), cast_slice_mut(out)).collect();
        let resident = batches.iter().map(|batch| self.make_resident(batch)).collect::<Result<Vec<_>, _>>()?;
        let launch_all = || resident.iter().try_for_each(|batch| code.launch(&batch.launches));
        // This run is not timed. It warms the device, and keeps it busy while the next ones are queued.
        launch_all()?;
        let elapsed = timer::time(context, || (0..repeats).try_for_each(|_| launch_all()))?;
        for (batch, resident) in batches.into_iter().zip(&resident) {
            transfers.download(resident.output.address(), batch.out)?;
        }
        Ok(Some(elapsed))
    }
}
