//! The commands. Results go to stdout; progress and logs go to stderr.

mod auditing;
mod backend;
mod backup;
mod client;
mod devices;
mod error;
mod io;
mod jobs;
mod logging;
mod models;
mod progress;
mod report;
mod serve;
mod settings;

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use error::UsageError;
pub(crate) use error::finish;
use io::print;
use logging::Process;
use settings::{Flags, Settings};

/// Runs GEMM, softmax and LLM decode on whichever fabric needs the least energy, with the same
/// bits on all of them and a signed receipt for every job.
#[derive(Parser)]
#[command(version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the HTTP API
    Serve(Box<serve::Args>),
    #[command(flatten)]
    Jobs(jobs::Command),
    /// Manage the models on this machine
    #[command(subcommand)]
    Models(models::Command),
    #[command(flatten)]
    Devices(devices::Command),
    #[command(flatten)]
    Auditing(auditing::Command),
    /// Copy the data folder into DIR, as a folder that can be started. It is safe while a service runs
    Backup {
        /// A new or empty folder
        dir: PathBuf,
    },
    /// Print a script that completes commands and flags in a shell
    Completions { shell: Shell },
}

impl Cli {
    pub(crate) fn run(self) -> Result<()> {
        let settings = Settings::resolve(self.flags)?;
        if let Some(name) = settings.engine.fabric.as_ref().filter(|name| name.contains('/'))
            && !matches!(self.command, Command::Jobs(jobs::Command::Run(_)))
        {
            let cause = format!("--fabric {name} names a node, which only `run` can ask for; leave the node out");
            return Err(UsageError(cause).into());
        }
        let process = if matches!(self.command, Command::Serve(_)) { Process::Service } else { Process::Command };
        logging::start(settings.log, process);
        match self.command {
            Command::Serve(args) => serve::serve(settings, *args),
            Command::Jobs(command) => command.run(settings),
            Command::Models(command) => command.run(settings),
            Command::Devices(command) => command.run(settings),
            Command::Auditing(command) => command.run(settings),
            Command::Backup { dir } => backup::run(&settings, &dir),
            Command::Completions { shell } => print_completions(shell),
        }
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_BIN_NAME"), &mut script);
    print(String::from_utf8(script)?.trim_end())
}
