//! wgpu reports errors through callbacks, and panics where there is none. These turn them into values.

use std::error::Error;
use std::iter;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::FabricError;

#[derive(Default)]
pub(super) struct ErrorState {
    /// Never cleared.
    lost: OnceLock<String>,
    /// The first error since the last check. Later ones only follow from it.
    error: Mutex<Option<FabricError>>,
}

impl ErrorState {
    pub(super) fn watch(device: &wgpu::Device) -> Arc<Self> {
        let errors = Arc::new(Self::default());
        let on_error = Arc::clone(&errors);
        let on_loss = Arc::clone(&errors);
        device.on_uncaptured_error(Arc::new(move |error| {
            let error = match error {
                wgpu::Error::OutOfMemory { source } => FabricError::OutOfMemory(causes(&*source)),
                wgpu::Error::Validation { source, .. } | wgpu::Error::Internal { source, .. } => {
                    FabricError::Driver(causes(&*source))
                }
            };
            on_error.error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.mark_lost(if message.is_empty() { format!("{reason:?}") } else { message });
        });
        errors
    }

    /// Fails if anything has gone wrong since the last check, or if the device was ever lost.
    pub(super) fn check(&self) -> Result<(), FabricError> {
        let error = self.error.lock().unwrap_or_else(PoisonError::into_inner).take();
        match (self.lost.get(), error) {
            (Some(reason), _) => Err(FabricError::Lost(reason.clone())),
            (None, Some(error)) => Err(error),
            (None, None) => Ok(()),
        }
    }

    /// Gives the device up. The first reason stays.
    pub(super) fn mark_lost(&self, reason: String) -> FabricError {
        FabricError::Lost(self.lost.get_or_init(|| reason).clone())
    }
}

fn causes(error: &(dyn Error + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
