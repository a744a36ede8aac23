// Runs the service's launch lists on a WebGPU device. It knows nothing of what they compute.

import { concat, fromBase64 } from "../lib/bytes.js";

/** @import { Bytes } from "../lib/bytes.js" */
/** @import { BufferName, Index, Job, Launch, LaunchList } from "./types.js" */
/** @typedef {Map<string, GPUBuffer>} Buffers */

/** The default alignment of a uniform binding. */
const ARGS_BYTES = 256;
/** Fills whatever should be written before it is read, so that a device that does nothing cannot pass with zeros. */
const JUNK = 0xa5;
/** @type {GPUErrorFilter[]} */
const ERROR_KINDS = ["validation", "out-of-memory", "internal"];

export class Driver {
  launches = 0;
  /** @type {string | undefined} */
  loss;
  #device;
  #shaders;
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();

  /**
   * @param {GPUDevice} device
   * @param {Index["shaders"]} shaders
   */
  constructor(device, shaders) {
    this.#device = device;
    this.#shaders = shaders;
    device.lost.then(({ message, reason }) => (this.loss = `the device was lost: ${message || reason}`));
  }

  get compilations() {
    return this.#pipelines.size;
  }

  /**
   * Gives the list's output, or throws the device's first error.
   * @param {LaunchList} list
   */
  async run(list) {
    /** @type {Buffers} */
    const resident = new Map();
    ERROR_KINDS.forEach((kind) => this.#device.pushErrorScope(kind));
    const [outcome] = await Promise.allSettled([this.#runSteps(list, resident)]);
    const errors = await Promise.all(ERROR_KINDS.map(() => this.#device.popErrorScope()));
    resident.forEach((buffer) => buffer.destroy());
    const fault = this.loss ?? errors.find(Boolean)?.message;
    if (fault !== undefined) throw new Error(fault);
    if (outcome.status === "rejected") throw outcome.reason;
    return outcome.value;
  }

  /**
   * @param {LaunchList} list
   * @param {Buffers} resident
   */
  async #runSteps({ steps, output_bytes }, resident) {
    const output = new Uint8Array(output_bytes).fill(JUNK);
    /** @type {Bytes[]} */
    let held = [];
    for (const step of steps) {
      if (step.step === "run") {
        await this.#runJob(step.job, resident, output.subarray(step.offset));
      } else if (step.step === "hold") {
        held = step.jobs.map(([, sizeBytes]) => new Uint8Array(sizeBytes));
        for (const [index, [job]] of step.jobs.entries()) await this.#runJob(job, resident, held[index]);
        const all = concat(...held);
        for (const [from, to, length] of step.copies) output.set(all.subarray(from, from + length), to);
      } else {
        for (const [index, job] of step.jobs.entries()) await this.#runJob(job, resident, output, held[index]);
      }
    }
    return output;
  }

  /**
   * @param {Job} job
   * @param {Buffers} resident
   * @param {Bytes} output
   * @param {Bytes} [upload] Replaces the bytes of the job's write.
   */
  async #runJob(job, resident, output, upload) {
    for (const [name, sizeBytes] of job.resident) this.#grow(resident, JSON.stringify(name), sizeBytes);
    const scratch = new Map(job.scratch.map(([name, sizeBytes]) => [JSON.stringify(name), this.#storage(sizeBytes)]));
    /** @param {BufferName} name */
    const find = (name) => {
      const buffer = scratch.get(JSON.stringify(name)) ?? resident.get(JSON.stringify(name));
      if (!buffer) throw new Error(`the list names the buffer ${JSON.stringify(name)} before making it`);
      return buffer;
    };
    try {
      for (const { buffer, offset, base64 } of job.writes) {
        this.#device.queue.writeBuffer(find(buffer), offset, upload ?? fromBase64(base64));
      }
      for (const launches of job.submissions) if (launches.length > 0) await this.#submit(launches, find);
      for (const { buffer, offset, rows, stride, row_bytes, out_offset, out_stride } of job.reads) {
        const bytes = await this.#download(find(buffer), offset, rows * stride);
        for (let row = 0; row < rows; row++) {
          output.set(bytes.subarray(row * stride, row * stride + row_bytes), out_offset + row * out_stride);
        }
      }
    } finally {
      scratch.forEach((buffer) => buffer.destroy());
    }
  }

  /**
   * @param {Launch[]} launches
   * @param {(name: BufferName) => GPUBuffer} find
   */
  async #submit(launches, find) {
    const device = this.#device;
    const pipelines = await Promise.all(launches.map(({ shader }) => this.#pipeline(shader)));
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    const uniforms = device.createBuffer({ size: launches.length * ARGS_BYTES, usage });
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    launches.forEach(({ args, buffers, workgroups }, index) => {
      const own = { buffer: uniforms, offset: index * ARGS_BYTES, size: ARGS_BYTES };
      device.queue.writeBuffer(uniforms, own.offset, new Uint32Array(args));
      const resources = [own, ...buffers.map((name) => ({ buffer: find(name) }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      pass.setPipeline(pipelines[index]);
      pass.setBindGroup(0, device.createBindGroup({ layout: pipelines[index].getBindGroupLayout(0), entries }));
      pass.dispatchWorkgroups(...workgroups);
    });
    pass.end();
    device.queue.submit([encoder.finish()]);
    uniforms.destroy();
    this.launches += launches.length;
  }

  /** @param {string} name */
  #pipeline(name) {
    const compile = () => {
      const code = this.#shaders.find((shader) => shader.name === name)?.source ?? "";
      const module = this.#device.createShaderModule({ label: name, code });
      return this.#device.createComputePipelineAsync({ label: name, layout: "auto", compute: { module } });
    };
    const pipeline = this.#pipelines.get(name) ?? compile();
    this.#pipelines.set(name, pipeline);
    return pipeline;
  }

  /** @param {number} size */
  #storage(size) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    // A binding holds at least one element of its array, and the widest is 16 bytes.
    const buffer = this.#device.createBuffer({ size: Math.max(size, 16), usage });
    this.#device.queue.writeBuffer(buffer, 0, new Uint8Array(size).fill(JUNK));
    return buffer;
  }

  /**
   * A resident buffer that grows keeps its contents.
   * @param {Buffers} resident
   * @param {string} key
   * @param {number} sizeBytes
   */
  #grow(resident, key, sizeBytes) {
    const old = resident.get(key);
    if (old && old.size >= sizeBytes) return;
    const grown = this.#storage(sizeBytes);
    if (old) this.#copy(old, 0, grown, old.size);
    old?.destroy();
    resident.set(key, grown);
  }

  /**
   * @param {GPUBuffer} source
   * @param {number} offset
   * @param {number} size
   */
  async #download(source, offset, size) {
    const staging = this.#device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    try {
      this.#copy(source, offset, staging, size);
      await staging.mapAsync(GPUMapMode.READ);
      return new Uint8Array(staging.getMappedRange().slice(0));
    } finally {
      staging.destroy();
    }
  }

  /**
   * @param {GPUBuffer} source
   * @param {number} offset
   * @param {GPUBuffer} target
   * @param {number} size
   */
  #copy(source, offset, target, size) {
    const encoder = this.#device.createCommandEncoder();
    encoder.copyBufferToBuffer(source, offset, target, 0, size);
    this.#device.queue.submit([encoder.finish()]);
  }
}
