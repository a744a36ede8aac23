//! `joulemux backup`.

use std::path::Path;

use anyhow::Result;
use joulemux_storage::{Backup, back_up};

use super::io::{print, print_json};
use super::settings::Settings;

pub(super) fn run(settings: &Settings, dir: &Path) -> Result<()> {
    let backup = back_up(&settings.engine.data_dir, dir)?;
    if settings.json {
        return print_json(&backup);
    }
    let Backup { origin, entries } = backup;
    print(format!(
        "{} is a data folder with the log {origin} (entries: {entries})\n\
         It holds the private keys. Start it only in place of the original, or the log forks.",
        dir.display()
    ))
}
