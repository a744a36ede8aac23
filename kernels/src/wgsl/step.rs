//! A decode step as one job.

use bytemuck::cast_slice;

use super::model::parts;
use super::product::{Product, VECTOR_BYTES};
use super::{Buffer, Job, Read, Shader, Target};
use crate::decode::{Epilogue, Op, Plan, Row};

/// What one value costs in a kernel that works on 64-bit values, in int8 multiply-adds.
pub(super) const VALUE_WORK: usize = 1024;

/// One step of a resident model. The reads fill the logits of the rows that want them.
pub fn step_job(target: Target, plan: &Plan, rows: &[Row]) -> Job<'static> {
    let mut step = Step { target, plan, rows: rows.to_vec(), residual: Buffer::Residual, job: Job::default() };
    for &op in plan.ops() {
        match op {
            Op::Embed { linear } => step.embed(linear),
            Op::Norm { norm } => step.norm(norm),
            Op::Rotate { width, exponent } => step.activate(Shader::Rotate, Buffer::Wide, width, &[exponent], None),
            Op::Linear { linear, epilogue } => step.linear(linear, epilogue),
            Op::Rope { layer } => step.rope(layer),
            Op::Attend { layer } => step.attend(layer),
            Op::Select if rows.iter().any(|row| row.wants_logits) => step.select(),
            Op::Select => break,
        }
    }
    step.job
}

/// A job that is being built. Every register is dense: its rows are as wide as its last writer made them.
pub(super) struct Step<'a> {
    pub(super) target: Target,
    pub(super) plan: &'a Plan,
    pub(super) rows: Vec<Row>,
    pub(super) job: Job<'static>,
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
        for (part, held) in parts(&self.target, &self.plan.linears()[linear]) {
            if tokens.iter().any(|&token| held.contains(&(token as usize))) {
                let buffers =
                    [Buffer::Tokens, Buffer::Weights { linear, part }, Buffer::Scales { linear, part }, self.residual];
                let work = tokens.len() * hidden * VALUE_WORK;
                self.launch(Shader::Embed, [hidden, tokens.len()], &[held.start, held.len()], &buffers, work);
            }
        }
    }

    fn norm(&mut self, norm: usize) {
        let constants = &self.plan.norms()[norm];
        let args = [constants.exponent, constants.epsilon as i32, (constants.epsilon >> 32) as i32];
        self.activate(Shader::Norm, self.residual, self.plan.shape().hidden, &args, Some(Buffer::Gains { norm }));
    }

    fn activate(&mut self, shader: Shader, input: Buffer, width: usize, constants: &[i32], gains: Option<Buffer>) {
        self.need_register(Buffer::Staged, 4 * width);
        self.need_register(Buffer::Activation, 2 * width);
        self.need_register(Buffer::Exponents, 4);
        let mut args = vec![width / 4];
        args.extend(constants.iter().map(|constant| constant.cast_unsigned() as usize));
        let mut buffers = vec![input, Buffer::Staged, Buffer::Activation, Buffer::Exponents];
        buffers.extend(gains);
        self.launch(shader, [self.rows.len(), 1], &args, &buffers, self.rows.len() * width * VALUE_WORK);
    }

    fn linear(&mut self, linear: usize, epilogue: Epilogue) {
        let matrix = &self.plan.linears()[linear];
        for (part, outputs) in parts(&self.target, matrix) {
            let quads = outputs.len().div_ceil(4);
            let in_register = |output_bytes: usize| (matrix.outputs() * output_bytes, outputs.start * output_bytes);
            // The numbers are those of `linear.wgsl`.
            let (out, (out_stride_bytes, out_offset_bytes), number) = match epilogue {
                Epilogue::Qkv => (Buffer::Qkv, in_register(4), 0),
                Epilogue::Residual => (self.residual, in_register(8), 1),
                Epilogue::SwiGlu => (Buffer::Wide, in_register(4), 2),
                Epilogue::Logits => (Buffer::Logits { part }, (quads * VECTOR_BYTES, 0), 0),
            };
            self.need_register(out, out_stride_bytes);
            let rows = 2 * self.rows.len();
            let depth_bytes = matrix.inputs;
            let product = Product { rows, quads, depth_bytes, out_stride_bytes, out_offset_bytes, epilogue: number };
            let weights = Buffer::Weights { linear, part };
            let scales = Buffer::Scales { linear, part };
            let buffers = [Buffer::Activation, weights, out, scales, Buffer::Exponents, Buffer::Tables];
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
        let buffers = [Buffer::KeptRows, self.residual, Buffer::Selected];
        self.launch(Shader::Select, [hidden / 2, kept.len()], &[], &buffers, kept.len() * hidden * VALUE_WORK);
        self.residual = Buffer::Selected;
    }
}
