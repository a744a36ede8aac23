//! Loaded kernels, and their launches: one by one, or captured as a graph.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::rc::Rc;

use cudarc::driver::sys::{CUfunction, CUgraphExec, CUmodule, CUstreamCaptureMode};
use joulemux_kernels::cuda::{Function, Launch, Module};

use super::context::Context;
use super::driver::call;
use crate::FabricError;

pub(super) struct Code {
    context: Rc<Context>,
    modules: Vec<CUmodule>,
    functions: HashMap<Function, CUfunction>,
}

impl Code {
    /// Has the driver compile the PTX for its device.
    pub(super) fn load(context: &Rc<Context>, modules: &[Module]) -> Result<Self, FabricError> {
        let c_string = |text| CString::new(text).expect("PTX holds no NUL");
        let mut code = Self { context: Rc::clone(context), modules: Vec::new(), functions: HashMap::new() };
        context.enter()?;
        for module in modules {
            let mut loaded = ptr::null_mut();
            let ptx = c_string(module.ptx());
            // SAFETY: `ptx` is a C string, and `loaded` is valid for writing.
            unsafe { call!(cuModuleLoadData(&mut loaded, ptx.as_ptr().cast())) }?;
            code.modules.push(loaded);
            for function in module.functions() {
                let mut handle = ptr::null_mut();
                let name = c_string(function.name());
                // SAFETY: the module is loaded, `name` is a C string, and `handle` is valid for writing.
                unsafe { call!(cuModuleGetFunction(&mut handle, loaded, name.as_ptr())) }?;
                code.functions.insert(function, handle);
            }
        }
        Ok(code)
    }

    /// Every module that was loaded is kept, so this counts the loads.
    pub(super) fn module_loads(&self) -> u64 {
        self.modules.len() as u64
    }

    /// Queues the launches, whose addresses must be those of live buffers.
    pub(super) fn launch(&self, launches: &[Launch]) -> Result<(), FabricError> {
        let stream = self.context.enter()?;
        for Launch { function, blocks, threads, argument, .. } in launches {
            let function = self.functions[function];
            let mut parameter = argument.as_ptr().cast_mut().cast();
            // SAFETY: the kernel has one parameter, of the size of `argument`, which the driver only copies.
            unsafe {
                call!(cuLaunchKernel(
                    function,
                    *blocks,
                    1,
                    1,
                    *threads,
                    1,
                    1,
                    0,
                    stream,
                    &mut parameter,
                    ptr::null_mut()
                ))
            }?;
        }
        Ok(())
    }

    /// Records the launches without running them.
    pub(super) fn capture(&self, launches: &[Launch]) -> Result<Graph, FabricError> {
        let stream = self.context.enter()?;
        let mut graph = ptr::null_mut();
        let mut executable = ptr::null_mut();
        // SAFETY: the stream is ours, the handles are valid for writing, and `graph` is used only
        // between its making and its destruction.
        unsafe {
            // In this mode other threads may go on using the driver.
            call!(cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let recorded = self.launch(launches);
            // The capture must end even after a failure, or the stream would stay unusable.
            let ended = call!(cuStreamEndCapture(stream, &mut graph));
            let made = recorded.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                let _ = call!(cuGraphDestroy(graph));
            }
            made.map(|()| Graph { context: Rc::clone(&self.context), executable })
        }
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        for &module in &self.modules {
            // SAFETY: the module is ours, and its functions go with `self`.
            self.context.free_when_idle(|| unsafe { call!(cuModuleUnload(module)) });
        }
    }
}

/// Launches that the driver queues with one call. It must not outlive its [`Code`].
pub(super) struct Graph {
    context: Rc<Context>,
    executable: CUgraphExec,
}

impl Graph {
    pub(super) fn launch(&self) -> Result<(), FabricError> {
        // SAFETY: the graph and the stream are ours.
        unsafe { call!(cuGraphLaunch(self.executable, self.context.enter()?)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        self.context.free_when_idle(|| unsafe { call!(cuGraphExecDestroy(self.executable)) });
    }
}
