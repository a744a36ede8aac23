//! Times queued work on the device's own clock.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUevent_flags};

use super::context::Context;
use super::driver::call;
use crate::FabricError;

/// How long the device takes over what `queue` puts on the stream. Work queued earlier is not counted.
pub(super) fn time(
    context: &Context,
    queue: impl FnOnce() -> Result<(), FabricError>,
) -> Result<Duration, FabricError> {
    let start = TimingEvent::new(context)?;
    let end = TimingEvent::new(context)?;
    start.record()?;
    queue()?;
    end.record()?;
    context.wait()?;
    let mut elapsed_ms = 0.0;
    // SAFETY: both events are ours, and `elapsed_ms` is valid for writing.
    unsafe { call!(cuEventElapsedTime(&mut elapsed_ms, start.event, end.event)) }?;
    Duration::try_from_secs_f32(elapsed_ms / 1e3)
        .map_err(|_| FabricError::Driver(format!("cuEventElapsedTime gave {elapsed_ms} ms")))
}

struct TimingEvent<'a> {
    context: &'a Context,
    event: CUevent,
}

impl<'a> TimingEvent<'a> {
    fn new(context: &'a Context) -> Result<Self, FabricError> {
        context.enter()?;
        let mut event = ptr::null_mut();
        // SAFETY: the context is current, and `event` is valid for writing.
        unsafe { call!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DEFAULT as u32)) }?;
        Ok(Self { context, event })
    }

    fn record(&self) -> Result<(), FabricError> {
        // SAFETY: the event and the stream are ours.
        unsafe { call!(cuEventRecord(self.event, self.context.enter()?)) }
    }
}

impl Drop for TimingEvent<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.context.free_when_idle(|| unsafe { call!(cuEventDestroy_v2(self.event)) });
    }
}
