//! `joulemux models check`: whether the integers suit a model.

use anyhow::{Context, Result, bail};
use joulemux_audit::{MAX_MEAN_KL_NATS, ModelCheck, check_model};
use joulemux_model::Folders;

use crate::cli::io::{print, print_json};
use crate::cli::progress;
use crate::cli::settings::Settings;

pub(super) fn check(settings: &Settings, name: &str) -> Result<()> {
    let (_, fabric) = settings.engine.open_one_fabric()?;
    let check = check_model(name, &Folders::from_env(), &*fabric, &progress::reporter())
        .with_context(|| format!("cannot check the model {name}"))?;
    if settings.json {
        print_json(&check)?;
    } else {
        print(describe(&check))?;
    }
    if let Some(fault) = check.fault() {
        bail!("the model {name} would be served badly: {fault}");
    }
    Ok(())
}

fn describe(check: &ModelCheck) -> String {
    let lines = [
        format!("{} tokens, against float32", check.tokens),
        format!("mean KL         {:.4} nats (the limit is {MAX_MEAN_KL_NATS})", check.mean_kl),
        format!("same top token  {:.1}%", 100.0 * check.same_top),
        format!("saturations     {}", check.saturations),
    ];
    lines.join("\n")
}
