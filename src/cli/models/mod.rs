//! `joulemux models`: the models on this machine's disk.

mod cache;
mod check;

use anyhow::Result;

use super::settings::Settings;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the cached models, with their sizes
    #[command(alias = "ls")]
    List,
    /// Download and convert a model, so that it is ready to serve
    Pull {
        /// OWNER/NAME[:QUANT] on Hugging Face, a folder or a GGUF file
        name: String,
    },
    /// Delete a model's converted weights and what was downloaded for it, but never your own files
    Rm {
        /// As `models list` or `models pull` names it
        name: String,
    },
    /// Compare a model's logits with float32's, and fail if joulemux would serve it badly
    Check {
        /// OWNER/NAME[:QUANT] on Hugging Face, a folder or a GGUF file
        name: String,
    },
}

impl Command {
    pub(super) fn run(self, settings: Settings) -> Result<()> {
        match self {
            Self::List => cache::list(&settings),
            Self::Pull { name } => cache::pull(&settings, &name),
            Self::Rm { name } => cache::remove(&settings, &name),
            Self::Check { name } => check::check(&settings, &name),
        }
    }
}
