//! `joulemux serve`: starting, reloading and stopping.

mod cluster;
mod greeting;
mod options;
mod reload;
mod stack;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use joulemux_engine::{Engine, random_bytes};
use joulemux_util::thread::thread_name;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use greeting::Greeting;
pub(super) use options::Args;
use options::Options;
use stack::Stack;

use super::client::AddressFiles;
use super::error::{UsageError, finish};
use super::settings::Settings;
use super::{devices, logging, progress};
use crate::http::{self, Access, Server, Service, Tokens};

/// For the data folder, drivers, surplus connections and local commands.
const OTHER_OPEN_FILES: u64 = 256;
/// For starting, reloading and stopping, beside the threads of requests.
const OTHER_THREADS: usize = 5;
/// How long jobs that were cancelled at the end of the drain get to leave a receipt, and then the engine to flush.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn serve(settings: Settings, args: Args) -> Result<()> {
    let usage_error = |error| UsageError(format!("{error:#}"));
    let mut options = Options::resolve(settings, args).map_err(usage_error)?;
    let access = options.access.read().map_err(usage_error)?;
    options.http_limits.connections = allow_connections(options.http_limits.connections);

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_name(thread_name("http"))
        .max_blocking_threads(options.http_limits.requests as usize + OTHER_THREADS)
        .enable_all()
        .build()?;
    let listener = runtime
        .block_on(async { http::bind(options.address) })
        .with_context(|| format!("cannot listen on {}; choose another with --listen", options.address))?;
    let stack = Stack::start(&options)?;

    let served = runtime.block_on(run(listener, access, &stack, options));
    let closed = stack.close();
    let status = finish(served.and(closed));
    // SAFETY: `_exit` only ends the process, and every answered job is already durable. A normal
    // exit would either wait for a download or a fabric's first tests, or unload drivers under them.
    unsafe { libc::_exit(status.into()) }
}

/// Serves until a signal comes or the start fails, and then drains.
async fn run(listener: TcpListener, access: Access, stack: &Stack, options: Options) -> Result<()> {
    let mut stop_signals = StopSignals::new()?;
    let access_hangups = signal(SignalKind::hangup())?;
    let model_hangups = signal(SignalKind::hangup())?;
    let scheme = if access.tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr()?);
    if access.tls.is_none() && !options.address.ip().is_loopback() {
        tracing::warn!("tokens and prompts cross the network unencrypted; pass --tls-cert and --tls-key");
    }
    let greeting = Greeting { url: url.clone(), needs_token: access.tokens.is_some() };

    let drain_timeout = Duration::from_secs(options.http_limits.drain_timeout_s);
    let server = Server::new(Service::new(Arc::clone(&stack.jobs), Arc::clone(&stack.api), options.http_limits));
    let (access_updates, access) = watch::channel(access);
    server.listen(listener, access);
    let _address_files = if options.access.has_secrets() {
        listen_privately(&server, &options.engine.data_dir)?
    } else {
        AddressFiles::write(&options.engine.data_dir, &url, None)?
    };
    tokio::spawn(reload::access(access_hangups, options.access, access_updates));
    tokio::spawn(reload::models(model_hangups, options.models_file, Arc::clone(stack.jobs.engine())));
    logging::announce(format_args!("listening on {url}"));

    let engine = Arc::clone(stack.jobs.engine());
    let outcome = tokio::select! {
        Err(error) = async { spawn_blocking(move || start_up(&engine, &greeting)).await? } => Err(error),
        () = stop_signals.next() => {
            logging::announce("stopping after the requests in flight; signal again to stop now");
            Ok(())
        }
    };
    tokio::select! {
        () = drain(&server, stack, drain_timeout) => {}
        () = stop_signals.next() => {}
    }
    outcome
}

/// Local commands come through a listener of their own, so that they need neither a caller's token
/// nor trust in the certificate. Whoever can read the data folder has the signing keys anyway.
fn listen_privately(server: &Server, data_dir: &Path) -> Result<AddressFiles> {
    let listener = http::bind((Ipv4Addr::LOCALHOST, 0).into()).context("cannot listen for local commands")?;
    let url = format!("http://{}", listener.local_addr()?);
    let token = hex::encode(random_bytes::<32>().context("cannot draw a token for local commands")?);
    let (_, access) = watch::channel(Access { tokens: Some(Tokens::local(&token)), ..Access::default() });
    server.listen(listener, access);
    AddressFiles::write(data_dir, &url, Some(&token))
}

fn start_up(engine: &Engine, greeting: &Greeting) -> Result<()> {
    engine.load_models(&progress::reporter())?;
    engine.wait_for_fabrics();
    if logging::is_only_json() {
        for fabric in engine.fabrics() {
            tracing::info!(fabric = fabric.id, status = ?fabric.status, reason = fabric.reason, "fabric");
        }
    } else {
        logging::announce(format_args!("\n{}\n", devices::describe(&engine.fabrics())));
    }
    engine.place_models()?;
    engine.check_started()?;
    logging::announce(if logging::is_only_json() { "ready".into() } else { greeting.first_steps(engine) });
    Ok(())
}

/// The job service drains last, since a request whose body is still arriving has yet to reach it.
async fn drain(server: &Server, stack: &Stack, drain_timeout: Duration) {
    let deadline = Instant::now() + drain_timeout;
    let cluster_drained = spawn_blocking({
        let stack = stack.clone();
        move || stack.drain_cluster(drain_timeout)
    });
    server.stop();
    if timeout_at(deadline, server.drained()).await.is_err() {
        tracing::warn!("cancelling the jobs that did not end within {} s", drain_timeout.as_secs());
    }

    let grace = deadline.saturating_duration_since(Instant::now());
    let jobs = Arc::clone(&stack.jobs);
    let jobs_drained = spawn_blocking(move || jobs.drain(grace));
    let all_drained = async { tokio::join!(jobs_drained, server.drained(), cluster_drained) };
    if timeout(grace + SHUTDOWN_TIMEOUT, all_drained).await.is_err() {
        tracing::warn!("leaving the requests and jobs that still have not ended");
    }

    let engine = Arc::clone(stack.jobs.engine());
    let _ = timeout(SHUTDOWN_TIMEOUT, spawn_blocking(move || engine.flush())).await;
}

/// Raises the limit on open files as far as `wanted` connections need, and returns how many fit.
fn allow_connections(wanted: u64) -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let Some(current) = limit.current else { return wanted };
    let open_files = current.max(wanted + OTHER_OPEN_FILES).min(limit.maximum.unwrap_or(u64::MAX));
    let is_raised = setrlimit(Resource::Nofile, Rlimit { current: Some(open_files), ..limit }).is_ok();
    let possible = open_files.saturating_sub(OTHER_OPEN_FILES).max(open_files / 4);
    if !is_raised || wanted <= possible {
        return wanted;
    }
    tracing::warn!("only {open_files} files may be open, so connections are limited to {possible}; raise `ulimit -n`");
    possible
}

struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
}

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
