//! The `joulemux` binary: a command line and an HTTP service around the engine.

mod cli;
mod http;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // Mesa's device-selection layer looks for a desktop, and prints an error on a server. Every
    // adapter is listed anyway, so the layer is not needed.
    // SAFETY: no other thread exists yet, so nothing reads the environment meanwhile.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    // A write past `ulimit -f` then fails as one to a full disk does, and does not end the process.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };

    cli::finish(cli::Cli::parse().run()).into()
}
