//! `joulemux backup`.

use std::path::Path;

use anyhow::Result;
use joulemux_engine::{Backup, back_up};
use serde_json::json;

use super::print;
use super::settings::Settings;

pub(super) fn run(settings: &Settings, dir: &Path) -> Result<()> {
    let backup = back_up(&settings.engine.data_dir, dir)?;
    if settings.json {
        return print(json!(backup));
    }
    let Backup { origin, entries } = backup;
    print(format!(
        "{} is a data folder with the log {origin} (entries: {entries})\n\
         It holds the private keys. Start it only in place of the original, or the log forks.",
        dir.display()
    ))
}
