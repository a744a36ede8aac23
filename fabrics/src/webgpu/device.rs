//! Runs jobs on one wgpu device.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::{iter, mem};

use bytemuck::cast_slice;
use joulemux_kernels::wgsl::{Buffer, KernelSet, Launch, Read, Shader, ShaderJob, Target};
use wgpu::CommandEncoder;

use super::errors::ErrorState;
use super::memory::{BufferPool, BufferPurpose, DeviceBuffer};
use crate::FabricError;

/// The default alignment of a uniform binding.
const ARGS_BYTES: usize = 256;
const MARKER_BYTES: usize = size_of::<u64>();

/// Buffers by the names that jobs give them.
pub(super) type Buffers = HashMap<Buffer, DeviceBuffer>;

#[derive(Clone)]
struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

pub(super) struct Device {
    pub(super) target: Target,
    pub(super) memory: Rc<BufferPool>,
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    errors: Arc<ErrorState>,
    pipelines: RefCell<HashMap<Shader, Pipeline>>,
    compilations: Cell<u64>,
    last_marker: Cell<u64>,
}

impl Device {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue, target: Target, capacity_bytes: u64) -> Self {
        let errors = ErrorState::watch(&device);
        let memory = Rc::new(BufferPool::new(device.clone(), Arc::clone(&errors), capacity_bytes));
        Self {
            target,
            memory,
            device,
            queue,
            errors,
            pipelines: RefCell::default(),
            compilations: Cell::new(0),
            last_marker: Cell::new(0),
        }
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
    pub(super) fn run(&self, job: &ShaderJob<'_>, resident: &mut Buffers, out: &mut [u8]) -> Result<(), FabricError> {
        let Err(error) = self.try_run(job, resident, out) else { return Ok(()) };
        // Staged uploads hold memory until they are submitted, and an idle buffer may still be mapped.
        self.queue.submit([]);
        let drained = self.wait();
        self.memory.free_idle();
        match drained {
            Err(lost @ FabricError::Lost(_)) => Err(lost),
            _ => Err(error),
        }
    }

    fn try_run(&self, job: &ShaderJob<'_>, resident: &mut Buffers, out: &mut [u8]) -> Result<(), FabricError> {
        self.errors.check()?;
        self.grow(&job.resident, resident)?;
        let mut scratch = Buffers::new();
        for &(name, size_bytes) in &job.scratch {
            scratch.insert(name, self.memory.allocate(BufferPurpose::Scratch, size_bytes)?);
        }
        let find = |name: Buffer| -> &wgpu::Buffer { scratch.get(&name).unwrap_or_else(|| &resident[&name]) };
        for write in &job.writes {
            self.queue.write_buffer(find(write.buffer), write.offset as u64, &write.bytes);
        }

        // Queued writes keep their order among submissions, so one buffer serves the arguments of each.
        let submissions = job.submissions(&self.target);
        let max_launches = submissions.iter().map(|launches| launches.len()).max().unwrap_or(0);
        let args = self.memory.allocate(BufferPurpose::Scratch, max_launches * ARGS_BYTES)?;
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
        let mut outcome = Ok(());
        for &(name, size_bytes) in needs {
            if resident.get(&name).is_some_and(|held| held.size() >= size_bytes as u64) {
                continue;
            }
            let grown = match self.memory.allocate(BufferPurpose::Resident, size_bytes) {
                Ok(grown) => grown,
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            };
            if let Some(old) = resident.get(&name) {
                copies.get_or_insert_with(|| self.encoder()).copy_buffer_to_buffer(old, 0, &grown, 0, old.size());
            }
            resident.insert(name, grown);
        }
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

    /// Submits, waits and reads back. A device can be lost silently and leave zeros behind,
    /// so its last act is to copy a marker, a number that no other job has, to the end of each read.
    fn finish<'a>(
        &self,
        mut encoder: CommandEncoder,
        reads: &[Read],
        find: impl Fn(Buffer) -> &'a wgpu::Buffer,
        out: &mut [u8],
    ) -> Result<(), FabricError> {
        self.last_marker.update(|count| count + 1);
        let marker = self.last_marker.get().to_le_bytes();
        let marker_source = self.memory.allocate(BufferPurpose::Scratch, MARKER_BYTES)?;
        self.queue.write_buffer(&marker_source, 0, &marker);

        // A job with nothing to read still shows its marker.
        let reads: Vec<_> = if reads.is_empty() { vec![None] } else { reads.iter().map(Some).collect() };
        let (sender, mapped) = mpsc::channel();
        let mut downloads = Vec::new();
        for read in reads {
            let size_bytes = read.map_or(0, Read::size_bytes);
            let download = self.memory.allocate(BufferPurpose::ReadBack, size_bytes + MARKER_BYTES)?;
            if let Some(read) = read {
                encoder.copy_buffer_to_buffer(find(read.buffer), read.offset as u64, &download, 0, size_bytes as u64);
            }
            encoder.copy_buffer_to_buffer(&marker_source, 0, &download, size_bytes as u64, MARKER_BYTES as u64);
            let sender = sender.clone();
            encoder.map_buffer_on_submit(&download, wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
            downloads.push((read, size_bytes, download));
        }
        self.queue.submit([encoder.finish()]);
        self.wait()?;
        if mapped.try_iter().flatten().count() != downloads.len() {
            return Err(self.errors.mark_lost("a result could not be read back".into()));
        }

        for (read, size_bytes, download) in downloads {
            let view = download.get_mapped_range(..).map_err(|error| self.errors.mark_lost(error.to_string()))?;
            if view[size_bytes..][..MARKER_BYTES] != marker {
                return Err(self.errors.mark_lost("it reported work as done that it had not finished".into()));
            }
            if let Some(read) = read {
                read.scatter(&view[..size_bytes], out);
            }
            drop(view);
            download.unmap();
        }
        self.errors.check()
    }

    /// Sleeps until the queue is empty. `wgpu::Device::poll` would panic on a lost device.
    fn wait(&self) -> Result<(), FabricError> {
        let core = self.device.as_core().expect("a native device has a core");
        if let Err(error) = core.poll(wgpu::wgt::PollType::wait_indefinitely()) {
            self.errors.mark_lost(error.to_string());
        }
        self.errors.check()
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
        self.errors.check()?;
        let pipeline = Pipeline { layout: pipeline.get_bind_group_layout(0), pipeline };
        self.pipelines.borrow_mut().insert(shader, pipeline.clone());
        Ok(pipeline)
    }

    fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }
}
