//! A softmax as jobs.

use bytemuck::cast_slice;

use super::job::split;
use super::{Buffer, Read, Shader, ShaderJob, Target};

/// The softmax of each row of `cols` values. Together the reads fill the result.
pub fn softmax_jobs(target: Target, x: &[f32], cols: usize) -> impl Iterator<Item = ShaderJob<'_>> {
    split(0..x.len() / cols, target.slab_bytes / (4 * cols)).map(move |rows| {
        let slab = &x[rows.start * cols..rows.end * cols];
        let mut job = ShaderJob::default();
        job.fill_scratch(Buffer::Input, cast_slice(slab));
        job.need_scratch(Buffer::PerRow, 4 * rows.len());
        // Each pass, its items, and what one value costs there in int8 multiply-adds.
        for (shader, items, value_work) in [
            (Shader::SoftmaxMax, rows.len(), 64),
            (Shader::SoftmaxExp, slab.len(), 4608),
            (Shader::SoftmaxSum, rows.len(), 256),
            (Shader::SoftmaxScale, slab.len(), 512),
        ] {
            let work = slab.len() as u64 * value_work;
            job.launches.push(target.launch(shader, [items, 1], &[cols], &[Buffer::Input, Buffer::PerRow], work));
        }
        job.reads.push(Read { out_offset: 4 * rows.start * cols, ..Read::whole(Buffer::Input, size_of_val(slab)) });
        job
    })
}
