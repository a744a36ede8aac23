//! Runs a GEMM or a softmax.

use std::rc::Rc;

use bytemuck::Pod;
use joulemux_kernels::cuda::{RowBuffers, RowMap};

use super::Device;
use super::pool::Buffer;
use super::transfer::MAX_MAPPED_BYTES;
use crate::{FabricError, Kernel};

pub(super) struct RowKernel {
    device: Rc<Device>,
    map: RowMap,
    weight: Option<Buffer>,
}

impl RowKernel {
    /// A softmax has an empty `weight`.
    pub(super) fn new(device: &Rc<Device>, map: RowMap, weight: &[u8]) -> Result<Self, FabricError> {
        let weight = (!weight.is_empty()).then(|| pack_weight(device, map, weight)).transpose()?;
        Ok(Self { device: Rc::clone(device), map, weight })
    }

    fn run_piece(&self, rows: usize, input: &[u8], out: &mut [u8]) -> Result<(), FabricError> {
        let Device { code, pool, transfers } = &*self.device;
        let buffer_if = |needed: bool, size_bytes| needed.then(|| pool.take(size_bytes)).transpose();
        let scratch_bytes = self.map.scratch_bytes(rows);
        let scratch = buffer_if(scratch_bytes > 0, scratch_bytes)?;
        let output = buffer_if(out.len() > MAX_MAPPED_BYTES, out.len())?;
        let input_copy = buffer_if(input.len() > MAX_MAPPED_BYTES || !self.map.reads_input_once(), input.len())?;

        let buffers = RowBuffers {
            weight: self.weight.as_ref().map_or(0, Buffer::address),
            input: match &input_copy {
                Some(copy) => transfers.upload(copy.address(), input).map(|()| copy.address())?,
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
        let (input, out): (&[u8], &mut [u8]) = (bytemuck::cast_slice(rows), bytemuck::cast_slice_mut(out));
        let (input_bytes, output_bytes) = self.map.row_bytes();
        let row_count = input.len() / input_bytes;
        // Kernels trust these sizes, and some write to the host's memory.
        assert_eq!((input.len(), out.len()), (row_count * input_bytes, row_count * output_bytes), "not whole rows");
        let piece_rows = self.map.piece_rows();
        let mut pieces = input.chunks(piece_rows * input_bytes).zip(out.chunks_mut(piece_rows * output_bytes));
        pieces.try_for_each(|(input, out)| self.run_piece(input.len() / input_bytes, input, out))
    }
}
