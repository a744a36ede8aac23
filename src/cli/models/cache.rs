//! `joulemux models list`, `pull` and `rm`. None needs the data folder, so they work beside a service.

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use joulemux_model::{CachedModel, Folders, Model, RemovedModel};
use serde::Serialize;

use crate::cli::io::{print, print_json};
use crate::cli::progress;
use crate::cli::report::{printable, table};
use crate::cli::settings::Settings;

#[derive(Serialize)]
struct CacheListing {
    models: Vec<CachedModel>,
}

pub(super) fn list(settings: &Settings) -> Result<()> {
    let models = CachedModel::list(&Folders::from_env());
    if settings.json {
        return print_json(&CacheListing { models });
    }
    if models.is_empty() {
        eprintln!("no model is cached; `joulemux models pull NAME` fetches one");
        return Ok(());
    }
    print(describe(&models))
}

pub(super) fn pull(settings: &Settings, name: &str) -> Result<()> {
    ensure!(!name.starts_with("synthetic:"), "a synthetic model has no files, so it needs no pull");
    let folders = Folders::from_env();
    Model::load_within(name, &folders, settings.engine.model_memory_bytes, &progress::reporter())
        .with_context(|| format!("cannot pull the model {name}"))?;
    let model = CachedModel::find(name, &folders)
        .with_context(|| format!("cannot enter {name} in {}", folders.catalog.display()))?;
    if settings.json { print_json(&model) } else { print(describe(&[model])) }
}

pub(super) fn remove(settings: &Settings, name: &str) -> Result<()> {
    let removed = CachedModel::remove(name, &Folders::from_env())?;
    if settings.json {
        return print_json(&removed);
    }
    let RemovedModel { name, freed_bytes, kept_bytes } = removed;
    print(format_args!("removed {}, which freed {}", printable(&name), HumanBytes(freed_bytes)))?;
    if kept_bytes > 0 {
        print(format_args!(
            "kept {} that another name needs, or that joulemux did not download",
            HumanBytes(kept_bytes)
        ))?;
    }
    Ok(())
}

fn describe(models: &[CachedModel]) -> String {
    let size = |bytes| if bytes == 0 { "-".into() } else { HumanBytes(bytes).to_string() };
    let mut rows = vec![["NAME", "SIZE", "CONVERTED", "HUB FILES", "COMMIT"].map(String::from).into()];
    for model in models {
        let commit = model.commit.as_ref().map_or("-".into(), |commit| commit.chars().take(12).collect::<String>());
        let sizes = [model.bytes, model.converted_bytes, model.hub_bytes].map(size);
        rows.push([printable(&model.name)].into_iter().chain(sizes).chain([printable(&commit)]).collect());
    }
    table(&rows)
}
