//! A model's constants and weights on the device.

use std::io;
use std::iter;
use std::ops::Range;

use bytemuck::cast_slice;

use super::job::{split, whole_units};
use super::{Buffer, ShaderJob, Target};
use crate::decode::{HeadStage, Linear, MAX_STEP_ROWS, Plan, Scale};
use crate::tables::tables;

/// Makes a model resident. A part of a matrix is read only when its job is asked for.
pub fn upload_jobs(target: Target, plan: &Plan) -> impl Iterator<Item = io::Result<ShaderJob<'_>>> {
    let matrices = plan.linears().iter().enumerate().flat_map(move |(linear, matrix)| {
        parts(&target, matrix).map(move |(part, rows)| {
            let padded_rows = rows.len().next_multiple_of(4);
            let mut weights = cast_slice(&matrix.read_rows(rows.clone())?).to_vec();
            weights.resize(padded_rows * matrix.row_words() * size_of::<u32>(), 0);
            let mut scales = cast_slice(&matrix.scales[rows]).to_vec();
            scales.resize(padded_rows * size_of::<Scale>(), 0);

            let mut job = ShaderJob::default();
            job.fill_resident(Buffer::Weights { linear, part }, weights);
            job.fill_resident(Buffer::Scales { linear, part }, scales);
            Ok(job)
        })
    });
    iter::once(Ok(constants_job(plan))).chain(matrices)
}

fn constants_job(plan: &Plan) -> ShaderJob<'_> {
    let mut job = ShaderJob::default();
    let tables = tables();
    let mut words = [tables.exp2, *plan.gate().table(), tables.sine].concat();
    for long_rope in [false, true] {
        words.extend(plan.attentions().iter().flat_map(|attention| cast_slice::<_, i32>(attention.steps(long_rope))));
    }
    job.fill_resident(Buffer::Tables, cast_slice(&words).to_vec());
    for (norm, constants) in plan.norms().iter().enumerate() {
        job.fill_resident(Buffer::Gains { norm }, cast_slice(&constants.gain));
    }
    let stages = plan.attentions().iter().map(|attention| &attention.head_stage);
    for (layer, stage) in stages.enumerate().filter(|(_, stage)| **stage != HeadStage::Plain) {
        job.fill_resident(Buffer::HeadStage { layer }, cast_slice(&stage.words()).to_vec());
    }
    job
}

/// The number and the rows of each part of a matrix. A part's logits must fit a buffer too.
pub(super) fn parts(target: &Target, matrix: &Linear) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let rows = target.part_bytes / (size_of::<u32>() * matrix.row_words().max(MAX_STEP_ROWS));
    split(0..matrix.outputs(), whole_units(rows, 4)).enumerate()
}
