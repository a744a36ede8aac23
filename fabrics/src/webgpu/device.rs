//! Runs jobs on one wgpu device.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::{iter, mem};

use bytemuck::cast_slice;
use joulemux_kernels::wgsl::{Buffer, Job, KernelSet, Launch, Read, Shader, Target};
use wgpu::CommandEncoder;

use super::faults::Faults;
use super::memory::{Lease, Memory, Purpose};
use crate::FabricError;

/// The default alignment of a uniform binding.
const ARGS_BYTES: usize = 256;
const SEAL_BYTES: usize = size_of::<u64>();

/// Buffers by the names that jobs give them.
pub(super) type Buffers = HashMap<Buffer, Lease>;

#[derive(Clone)]
struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

pub(super) struct Device {
    pub(super) target: Target,
    pub(super) memory: Rc<Memory>,
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    faults: Arc<Faults>,
    pipelines: RefCell<HashMap<Shader, Pipeline>>,
    compilations: Cell<u64>,
    jobs_sealed: Cell<u64>,
}

impl Device {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue, target: Target, capacity_bytes: u64) -> Self {
        let faults = Faults::watch(&device);
        let memory = Rc::new(Memory::new(device.clone(), Arc::clone(&faults), capacity_bytes));
        let (pipelines, compilations, jobs_sealed) = Default::default();
        Self { target, memory, device, queue, faults, pipelines, compilations, jobs_sealed }
    }

    pub(super) fn compilations(&self) -> u64 {
        self.compilations.get()
    }

    /// The other set's pipelines are dropped, since on a software adapter they hold the host's memory.
    pub(super) fn use_kernels(&mut self, set: KernelSet) {
        if mem::replace(&mut self.target.set, set) != set {
            self.pipelines.get_mut().clear();
        }
    }

    /// Runs the job to its end, and scatters its reads into `out`.
    pub(super) fn run(&self, job: &Job<'_>, resident: &mut Buffers, out: &mut [u8]) -> Result<(), FabricError> {
        self.try_run(job, resident, out).map_err(|error| {
            // Staged uploads hold memory until they are submitted, and an idle buffer may still be mapped.
            self.queue.submit([]);
            let settled = self.wait();
            self.memory.free_idle();
            match settled {
                Err(lost @ FabricError::Lost(_)) => lost,
                _ => error,
            }
        })
    }

    fn try_run(&self, job: &Job<'_>, resident: &mut Buffers, out: &mut [u8]) -> Result<(), FabricError> {
        self.faults.check()?;
        self.grow(&job.resident, resident)?;
        let lease = |&(name, size_bytes)| Ok((name, self.memory.lease(Purpose::Scratch, size_bytes)?));
        let scratch = job.scratch.iter().map(lease).collect::<Result<Buffers, FabricError>>()?;
        let find = |name: Buffer| -> &wgpu::Buffer { scratch.get(&name).unwrap_or_else(|| &resident[&name]) };
        for write in &job.writes {
            self.queue.write_buffer(find(write.buffer), write.offset as u64, &write.bytes);
        }

        // Queued writes keep their order among submissions, so one buffer serves the arguments of each.
        let submissions = job.submissions(&self.target);
        let most_launches = submissions.iter().map(|launches| launches.len()).max().unwrap_or(0);
        let args = self.memory.lease(Purpose::Scratch, most_launches * ARGS_BYTES)?;
        let mut encoder = self.encoder();
        for (index, launches) in submissions.into_iter().enumerate() {
            if index > 0 {
                self.queue.submit([mem::replace(&mut encoder, self.encoder()).finish()]);
            }
            self.encode(&mut encoder, launches, &args, find)?;
        }
        self.finish(encoder, &job.reads, find, out)
    }

    /// The copies are submitted at once, because the queue's later writes must land on top of them.
    fn grow(&self, needs: &[(Buffer, usize)], resident: &mut Buffers) -> Result<(), FabricError> {
        let mut copies = None;
        let outcome = needs.iter().try_for_each(|&(name, size_bytes)| {
            if resident.get(&name).is_none_or(|held| held.size() < size_bytes as u64) {
                let grown = self.memory.lease(Purpose::Resident, size_bytes)?;
                if let Some(old) = resident.get(&name) {
                    copies.get_or_insert_with(|| self.encoder()).copy_buffer_to_buffer(old, 0, &grown, 0, old.size());
                }
                resident.insert(name, grown);
            }
            Ok(())
        });
        if let Some(copies) = copies {
            self.queue.submit([copies.finish()]);
        }
        outcome
    }

    fn encode<'a>(
        &self,
        encoder: &mut CommandEncoder,
        launches: &[Launch],
        args: &wgpu::Buffer,
        find: impl Fn(Buffer) -> &'a wgpu::Buffer,
    ) -> Result<(), FabricError> {
        let mut bytes = vec![0; launches.len() * ARGS_BYTES];
        for (slot, launch) in bytes.chunks_exact_mut(ARGS_BYTES).zip(launches) {
            slot[..4 * launch.args.len()].copy_from_slice(cast_slice(&launch.args));
        }
        self.queue.write_buffer(args, 0, &bytes);

        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (launch, offset) in launches.iter().zip((0..).step_by(ARGS_BYTES)) {
            let Pipeline { pipeline, layout } = self.pipeline(launch.shader)?;
            let args = wgpu::BufferBinding { buffer: args, offset, size: NonZeroU64::new(ARGS_BYTES as u64) };
            let buffers = launch.buffers.iter().map(|&name| find(name).as_entire_binding());
            let resources = iter::once(wgpu::BindingResource::Buffer(args)).chain(buffers);
            let entries: Vec<_> =
                resources.zip(0..).map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }).collect();
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries };
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &self.device.create_bind_group(&descriptor), &[]);
            pass.dispatch_workgroups(launch.workgroups[0], launch.workgroups[1], 1);
        }
        Ok(())
    }

    /// Submits, waits and reads back. A device can be lost without a word and leave zeros behind,
    /// so its last act is to copy a number that no other job has to the end of each read.
    fn finish<'a>(
        &self,
        mut encoder: CommandEncoder,
        reads: &[Read],
        find: impl Fn(Buffer) -> &'a wgpu::Buffer,
        out: &mut [u8],
    ) -> Result<(), FabricError> {
        self.jobs_sealed.update(|count| count + 1);
        let seal = self.jobs_sealed.get().to_le_bytes();
        let seal_source = self.memory.lease(Purpose::Scratch, SEAL_BYTES)?;
        self.queue.write_buffer(&seal_source, 0, &seal);

        // A job with nothing to read still shows its seal.
        let reads: Vec<_> = if reads.is_empty() { vec![None] } else { reads.iter().map(Some).collect() };
        let (sender, mapped) = mpsc::channel();
        let mut downloads = Vec::new();
        for read in reads {
            let size_bytes = read.map_or(0, Read::size_bytes);
            let download = self.memory.lease(Purpose::ReadBack, size_bytes + SEAL_BYTES)?;
            if let Some(read) = read {
                encoder.copy_buffer_to_buffer(find(read.buffer), read.offset as u64, &download, 0, size_bytes as u64);
            }
            encoder.copy_buffer_to_buffer(&seal_source, 0, &download, size_bytes as u64, SEAL_BYTES as u64);
            let sender = sender.clone();
            encoder.map_buffer_on_submit(&download, wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
            downloads.push((read, size_bytes, download));
        }
        self.queue.submit([encoder.finish()]);
        self.wait()?;
        if mapped.try_iter().flatten().count() != downloads.len() {
            return Err(self.faults.lose("a result could not be read back".into()));
        }

        for (read, size_bytes, download) in downloads {
            let view = download.get_mapped_range(..).map_err(|error| self.faults.lose(error.to_string()))?;
            if view[size_bytes..][..SEAL_BYTES] != seal {
                return Err(self.faults.lose("it reported work as done that it had not finished".into()));
            }
            if let Some(read) = read {
                read.scatter(&view[..size_bytes], out);
            }
            drop(view);
            download.unmap();
        }
        self.faults.check()
    }

    /// Sleeps until the queue is empty. `wgpu::Device::poll` would panic on a lost device.
    fn wait(&self) -> Result<(), FabricError> {
        let core = self.device.as_core().expect("a native device has a core");
        if let Err(error) = core.poll(wgpu::wgt::PollType::wait_indefinitely()) {
            self.faults.lose(error.to_string());
        }
        self.faults.check()
    }

    fn pipeline(&self, shader: Shader) -> Result<Pipeline, FabricError> {
        if let Some(pipeline) = self.pipelines.borrow().get(&shader) {
            return Ok(pipeline.clone());
        }
        let label = format!("{shader:?}");
        let source = wgpu::ShaderSource::Wgsl(shader.source(self.target.set).into());
        let module = self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: Some(&label), source });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: None,
            module: &module,
            entry_point: Some("main"),
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        self.compilations.update(|count| count + 1);
        self.faults.check()?;
        let pipeline = Pipeline { layout: pipeline.get_bind_group_layout(0), pipeline };
        self.pipelines.borrow_mut().insert(shader, pipeline.clone());
        Ok(pipeline)
    }

    fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }
}
