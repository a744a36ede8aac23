//! A decode step as one job.

use bytemuck::cast_slice;

use super::model::parts;
use super::product::{Product, VECTOR_BYTES};
use super::{Buffer, Read, Shader, ShaderJob, Target};
use crate::decode::{Epilogue, Op, Plan, Row, Saturation};
use crate::fixed::BLOCK;

/// What one value costs in a kernel that works on 64-bit values, in int8 multiply-adds.
pub(super) const VALUE_WORK: usize = 1024;

/// One step of a resident model. The reads fill the logits of the rows that want them, and then each row's flags.
pub fn step_job(target: Target, plan: &Plan, rows: &[Row]) -> ShaderJob<'static> {
    let mut step = Step { target, plan, rows: rows.to_vec(), residual: Buffer::Residual, job: ShaderJob::default() };
    let flag_bytes = size_of::<u32>() * rows.len();
    step.job.fill_scratch(Buffer::Flags, vec![0; flag_bytes]);
    for &op in plan.ops() {
        match op {
            Op::Embed { linear } => step.embed(linear),
            Op::Norm { norm, rotates } => step.norm(norm, rotates),
            Op::Quantize { width, exponent, rotates, check } => {
                step.need_activation(width);
                let buffers = [Buffer::Wide, Buffer::Flags, Buffer::Staged, Buffer::Activation, Buffer::Factors];
                step.per_row(Shader::Quantize, width, [exponent, 0, 0, rotates.into(), check.flag()], &buffers);
            }
            Op::AddNorm { norm } => {
                let buffers = [Buffer::Wide, Buffer::Flags, step.residual, Buffer::Gains { norm }];
                step.per_row(Shader::AddNorm, plan.shape().hidden, step.norm_args(norm, false), &buffers);
            }
            Op::Linear { linear, epilogue } => step.linear(linear, epilogue),
            Op::Rope { layer } => step.rope(layer),
            Op::Attend { layer } => step.attend(layer),
            Op::Select if rows.iter().any(|row| row.wants_logits) => step.select(),
            Op::Select => break,
        }
    }
    let logit_bytes = size_of::<i32>() * plan.shape().vocabulary * rows.iter().filter(|row| row.wants_logits).count();
    step.job.reads.push(Read { out_offset: logit_bytes, ..Read::whole(Buffer::Flags, flag_bytes) });
    step.job
}

/// A job that is being built. Every register is dense: its rows are as wide as its last writer made them.
pub(super) struct Step<'a> {
    pub(super) target: Target,
    pub(super) plan: &'a Plan,
    pub(super) rows: Vec<Row>,
    pub(super) job: ShaderJob<'static>,
    residual: Buffer,
}

impl Step<'_> {
    pub(super) fn launch(
        &mut self,
        shader: Shader,
        items: [usize; 2],
        args: &[usize],
        buffers: &[Buffer],
        work: usize,
    ) {
        self.job.launches.push(self.target.launch(shader, items, args, buffers, work as u64));
    }

    pub(super) fn need_register(&mut self, buffer: Buffer, row_bytes: usize) {
        self.job.need_scratch(buffer, self.rows.len() * row_bytes);
    }

    fn embed(&mut self, linear: usize) {
        let hidden = self.plan.shape().hidden;
        let tokens: Vec<u32> = self.rows.iter().map(|row| row.token).collect();
        self.job.fill_scratch(Buffer::Tokens, cast_slice(&tokens).to_vec());
        self.need_register(self.residual, 8 * hidden);
        let matrix = &self.plan.linears()[linear];
        for (part, held) in parts(&self.target, matrix) {
            if tokens.iter().any(|&token| held.contains(&(token as usize))) {
                let buffers =
                    [Buffer::Tokens, Buffer::Weights { linear, part }, Buffer::Scales { linear, part }, self.residual];
                let work = tokens.len() * hidden * VALUE_WORK;
                let format = matrix.format;
                let args =
                    [held.start, held.len(), matrix.row_words() / 4, format.is_rotated().into(), format.descriptor()];
                self.launch(Shader::Embed, [hidden, tokens.len()], &args, &buffers, work);
            }
        }
    }

    fn norm(&mut self, norm: usize, rotates: bool) {
        let hidden = self.plan.shape().hidden;
        self.need_activation(hidden);
        let buffers =
            [self.residual, Buffer::Flags, Buffer::Staged, Buffer::Activation, Buffer::Factors, Buffer::Gains { norm }];
        self.per_row(Shader::Norm, hidden, self.norm_args(norm, rotates), &buffers);
    }

    fn norm_args(&self, norm: usize, rotates: bool) -> [i32; 5] {
        let constants = &self.plan.norms()[norm];
        // Selecting rows has checked them already.
        let flag = if self.residual == Buffer::Selected { 0 } else { Saturation::Residual.flag() };
        [constants.exponent, constants.epsilon as i32, (constants.epsilon >> 32) as i32, rotates.into(), flag]
    }

    fn need_activation(&mut self, width: usize) {
        self.need_register(Buffer::Staged, 4 * width);
        self.need_register(Buffer::Activation, width);
        self.need_register(Buffer::Factors, 4 * (1 + width / BLOCK));
    }

    /// `constants` are the `Args` of `row.wgsl` from the exponent on.
    fn per_row(&mut self, shader: Shader, width: usize, constants: [i32; 5], buffers: &[Buffer]) {
        let args = [&[width / 4], &constants.map(|constant| constant.cast_unsigned() as usize)[..]].concat();
        self.launch(shader, [self.rows.len(), 1], &args, buffers, self.rows.len() * width * VALUE_WORK);
    }

    fn linear(&mut self, linear: usize, epilogue: Epilogue) {
        let matrix = &self.plan.linears()[linear];
        for (part, outputs) in parts(&self.target, matrix) {
            let quads = outputs.len().div_ceil(4);
            let in_register = |output_bytes: usize| (matrix.outputs() * output_bytes, outputs.start * output_bytes);
            // The numbers are those of `linear.wgsl`.
            let (out, (out_stride_bytes, out_offset_bytes), number) = match epilogue {
                Epilogue::Qkv { first } => {
                    (Buffer::Qkv, (4 * self.plan.shape().qkv_width(), 4 * (first + outputs.start)), 0)
                }
                Epilogue::Residual => (self.residual, in_register(8), 1),
                Epilogue::Wide => (Buffer::Wide, in_register(8), 2),
                Epilogue::Glu => (Buffer::Wide, in_register(4), 3),
                Epilogue::Logits => (Buffer::Logits { part }, (quads * VECTOR_BYTES, 0), 0),
            };
            self.need_register(out, out_stride_bytes);
            let product = Product {
                rows: self.rows.len(),
                quads,
                depth_bytes: matrix.inputs,
                out_stride_bytes,
                out_offset_bytes,
                epilogue: number,
                format: matrix.format,
            };
            let weights = Buffer::Weights { linear, part };
            let scales = Buffer::Scales { linear, part };
            let buffers = [Buffer::Activation, weights, out, scales, Buffer::Factors, Buffer::Tables];
            self.job.launches.push(product.launch(&self.target, [Shader::LinearVector, Shader::LinearTile], &buffers));
            if epilogue == Epilogue::Logits {
                self.job.reads.push(Read {
                    buffer: out,
                    offset: 0,
                    rows: self.rows.len(),
                    stride: out_stride_bytes,
                    row_bytes: 4 * outputs.len(),
                    out_offset: 4 * outputs.start,
                    out_stride: 4 * matrix.outputs(),
                });
            }
        }
    }

    fn select(&mut self) {
        let kept: Vec<u32> = (0..).zip(&self.rows).filter(|(_, row)| row.wants_logits).map(|(i, _)| i).collect();
        if kept.len() == self.rows.len() {
            return;
        }
        let hidden = self.plan.shape().hidden;
        self.rows.retain(|row| row.wants_logits);
        self.job.fill_scratch(Buffer::KeptRows, cast_slice(&kept).to_vec());
        self.need_register(Buffer::Selected, 8 * hidden);
        let buffers = [Buffer::KeptRows, self.residual, Buffer::Selected, Buffer::Flags];
        self.launch(Shader::Select, [hidden / 2, kept.len()], &[], &buffers, kept.len() * hidden * VALUE_WORK);
        self.residual = Buffer::Selected;
    }
}
