//! Shows a model's download and conversion.

use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressStyle};
use joulemux_engine::Progress;

use super::logging;

/// Shows a bar for each task, or a line where stderr is no terminal.
pub(super) fn reporter() -> impl Fn(Progress<'_>) + Sync {
    let style =
        ProgressStyle::with_template("{msg:32} {wide_bar} {bytes}/{total_bytes} {eta}").expect("it is well formed");
    let current = Mutex::new(ProgressBar::hidden());
    move |Progress { task, done_bytes, total_bytes }| {
        let mut bar = current.lock().unwrap();
        if bar.message() != task {
            *bar = ProgressBar::new(total_bytes).with_style(style.clone()).with_message(task.to_owned());
            if bar.is_hidden() {
                logging::announce(task);
            }
        }
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    }
}
