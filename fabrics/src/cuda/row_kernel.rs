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
struct Piece<'a> {
    rows: usize,
    input: &'a [u8],
    out: &'a mut [u8],
}

/// A piece on the device, whose launches can be repeated.
struct ResidentPiece {
    launches: Vec<Launch>,
    output: Buffer,
    _input: Buffer,
    _scratch: Option<Buffer>,
}

impl RowKernel {
    /// A softmax has an empty `weight`.
    pub(super) fn new(device: &Rc<Device>, map: RowMap, weight: &[u8]) -> Result<Self, FabricError> {
        let weight = (!weight.is_empty()).then(|| pack_weight(device, map, weight)).transpose()?;
        Ok(Self { device: Rc::clone(device), map, weight })
    }

    fn pieces<'a>(&self, input: &'a [u8], out: &'a mut [u8]) -> impl Iterator<Item = Piece<'a>> {
        let (input_bytes, output_bytes) = self.map.row_bytes();
        let row_count = input.len() / input_bytes;
        // Kernels trust these sizes, and some write to the host's memory.
        assert_eq!((input.len(), out.len()), (row_count * input_bytes, row_count * output_bytes), "not whole rows");
        let piece_rows = self.map.piece_rows();
        let pieces = input.chunks(piece_rows * input_bytes).zip(out.chunks_mut(piece_rows * output_bytes));
        pieces.map(move |(input, out)| Piece { rows: input.len() / input_bytes, input, out })
    }

    fn run_piece(&self, Piece { rows, input, out }: Piece<'_>) -> Result<(), FabricError> {
        let Device { code, pool, transfers, .. } = &*self.device;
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

    fn make_resident(&self, piece: &Piece<'_>) -> Result<ResidentPiece, FabricError> {
        let Device { pool, transfers, .. } = &*self.device;
        let (input, output) = (pool.take(piece.input.len())?, pool.take(piece.out.len())?);
        transfers.upload(input.address(), piece.input)?;
        // A pooled buffer may hold an earlier run's result, which must not pass for this one's.
        transfers.upload(output.address(), piece.out)?;
        let scratch_bytes = self.map.scratch_bytes(piece.rows);
        let scratch = (scratch_bytes > 0).then(|| pool.take(scratch_bytes)).transpose()?;
        let buffers = RowBuffers {
            weight: self.weight.as_ref().map_or(0, Buffer::address),
            input: input.address(),
            scratch: scratch.as_ref().map_or(0, Buffer::address),
            output: output.address(),
        };
        let launches = self.map.launches(piece.rows, buffers);
        Ok(ResidentPiece { launches, output, _input: input, _scratch: scratch })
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
        self.pieces(cast_slice(rows), cast_slice_mut(out)).try_for_each(|piece| self.run_piece(piece))
    }

    /// All pieces are resident together, so that a repeat finds no more in the caches than a whole job would leave.
    fn time_on_device(
        &mut self,
        rows: &[Input],
        out: &mut [Output],
        repeats: u32,
    ) -> Result<Option<Duration>, FabricError> {
        let Device { context, code, transfers, .. } = &*self.device;
        let pieces: Vec<_> = self.pieces(cast_slice(rows), cast_slice_mut(out)).collect();
        let resident = pieces.iter().map(|piece| self.make_resident(piece)).collect::<Result<Vec<_>, _>>()?;
        let launch_all = || resident.iter().try_for_each(|piece| code.launch(&piece.launches));
        // This run is not timed. It warms the device, and keeps it busy while the next ones are queued.
        launch_all()?;
        let elapsed = timer::time(context, || (0..repeats).try_for_each(|_| launch_all()))?;
        for (piece, resident) in pieces.into_iter().zip(&resident) {
            transfers.download(resident.output.address(), piece.out)?;
        }
        Ok(Some(elapsed))
    }
}
