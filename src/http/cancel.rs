//! Stops the jobs of a client that has left.

use joulemux_engine::Cancel;

/// Hyper drops a handler's future, or its response's body, when the client leaves. Either may hold this.
pub(super) struct CancelOnDrop(pub(super) Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
