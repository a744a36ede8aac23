//! `joulemux serve`: starting, reloading and stopping.

mod cluster;
mod greeting;
mod options;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use joulemux_cluster::Cluster;
use joulemux_engine::{Desk, Engine};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

pub(super) use options::Args;
use options::{AccessFiles, Options};

use super::backend::Signpost;
use super::settings::Settings;
use super::{UsageError, devices, logging, progress};
use crate::http::{self, Access, Server, Service, Tokens};

/// For the data folder, drivers, surplus connections and local commands.
const OTHER_OPEN_FILES: u64 = 256;
/// For starting and stopping, beside the threads of requests.
const OTHER_THREADS: usize = 4;
/// How long jobs that were cancelled at the end of the drain get to leave a receipt, and then the engine to close.
const LAST_WORDS: Duration = Duration::from_secs(10);

pub(super) fn serve(settings: Settings, args: Args) -> Result<()> {
    let misused = |error| UsageError(format!("{error:#}"));
    let mut options = Options::resolve(settings, args).map_err(misused)?;
    let access = options.access.read().map_err(misused)?;
    options.limits.connections = allow_connections(options.limits.connections);

    let threads = options.limits.requests as usize + OTHER_THREADS;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.thread_name("jmx-http").max_blocking_threads(threads).enable_all().build()?;
    let listener = runtime.block_on(async { http::bind(options.address) });
    let listener =
        listener.with_context(|| format!("cannot listen on {}; choose another with --listen", options.address))?;
    let desk = Arc::new(Desk::open(Arc::new(Engine::start(options.engine.clone())?))?);
    let cluster = options.cluster.take().map(|settings| Cluster::join(Arc::clone(&desk), settings).map(Arc::new));
    let cluster = cluster.transpose().context("cannot start the threads for NATS")?;

    let served = runtime.block_on(run(listener, access, &desk, cluster.as_ref(), options));
    cluster.as_deref().map(Cluster::leave);
    let closed = desk.close().context("the stop was not clean");
    let status = super::conclude(served.and(closed));
    // SAFETY: `_exit` only ends the process, and every answered job is already durable. A normal
    // exit would either wait for a download or a fabric's first tests, or unload drivers under them.
    unsafe { libc::_exit(status.into()) }
}

async fn run(
    listener: TcpListener,
    access: Access,
    desk: &Arc<Desk>,
    cluster: Option<&Arc<Cluster>>,
    options: Options,
) -> Result<()> {
    let (mut signals, hangups) = (Signals::new()?, signal(SignalKind::hangup())?);
    let server = Server::new(Service::new(Arc::clone(desk), options.limits.clone()));
    let url = format!("{}://{}", if access.tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    if access.tls.is_none() && !options.address.ip().is_loopback() {
        tracing::warn!("tokens and prompts cross the network unencrypted; pass --tls-cert and --tls-key");
    }
    let first_steps = greeting::first_steps(&url, &options.engine, access.tokens.is_some());
    let (rules, access) = watch::channel(access);
    server.listen(listener, access);
    let _signpost = if options.access.has_secrets() {
        listen_privately(&server, &options.engine.data_dir)?
    } else {
        Signpost::put_up(&options.engine.data_dir, &url, None)?
    };
    tokio::spawn(reload(hangups, options.access, rules));
    logging::announce(format_args!("listening on {url}"));

    let starting = Arc::clone(desk.engine());
    let outcome = tokio::select! {
        Err(error) = async { spawn_blocking(move || start_up(&starting, &first_steps)).await? } => Err(error),
        () = signals.next() => {
            logging::announce("stopping after the requests in flight; signal again to stop now");
            Ok(())
        }
    };
    tokio::select! {
        () = drain(&server, desk, cluster.cloned(), Duration::from_secs(options.limits.drain_timeout_s)) => {}
        () = signals.next() => {}
    }
    outcome
}

/// Local commands come through a listener of their own, so that they need neither a caller's token
/// nor trust in the certificate. Whoever can read the data folder has the signing keys anyway.
fn listen_privately(server: &Server, data_dir: &Path) -> Result<Signpost> {
    let listener = http::bind((Ipv4Addr::LOCALHOST, 0).into()).context("cannot listen for local commands")?;
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).context("cannot draw a token for local commands")?;
    let (url, token) = (format!("http://{}", listener.local_addr()?), hex::encode(secret));
    server.listen(listener, watch::channel(Access { tokens: Some(Tokens::local(&token)), ..Access::default() }).1);
    Signpost::put_up(data_dir, &url, Some(&token))
}

async fn reload(mut hangups: Signal, files: AccessFiles, rules: watch::Sender<Access>) {
    while hangups.recv().await.is_some() {
        if !files.has_secrets() {
            tracing::info!("nothing to reload, since the service has no tokens and no certificate");
            continue;
        }
        match files.read() {
            Ok(access) => {
                rules.send_replace(access);
                tracing::info!("reloaded the tokens and the certificate");
            }
            Err(error) => tracing::error!("the old tokens and certificate stay in use: {error:#}"),
        }
    }
}

fn start_up(engine: &Engine, first_steps: &str) -> Result<()> {
    progress::load_models(engine)?;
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
    logging::announce(if logging::is_only_json() { "ready" } else { first_steps });
    Ok(())
}

/// The desk closes last, since a request whose body is still arriving has yet to reach it.
async fn drain(server: &Server, desk: &Arc<Desk>, cluster: Option<Arc<Cluster>>, limit: Duration) {
    let deadline = Instant::now() + limit;
    let guests = spawn_blocking(move || cluster.map(|cluster| cluster.drain(limit)));
    server.stop();
    if timeout_at(deadline, server.drained()).await.is_err() {
        tracing::warn!("cancelling the jobs that did not end within {} s", limit.as_secs());
    }
    let (grace, desk, engine) =
        (deadline.saturating_duration_since(Instant::now()), Arc::clone(desk), Arc::clone(desk.engine()));
    let ended = async { tokio::join!(spawn_blocking(move || desk.drain(grace)), server.drained(), guests) };
    if timeout(grace + LAST_WORDS, ended).await.is_err() {
        tracing::warn!("leaving the requests and jobs that still have not ended");
    }
    let _ = timeout(LAST_WORDS, spawn_blocking(move || engine.close())).await;
}

/// Raises the limit on open files as far as `wanted` connections need, and returns how many fit.
fn allow_connections(wanted: u64) -> u64 {
    let mut files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only access `files`, which outlives them.
    let is_set = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut files) == 0 && {
            files.rlim_cur = files.rlim_cur.max(wanted + OTHER_OPEN_FILES).min(files.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &files) == 0
        }
    };
    let possible = files.rlim_cur.saturating_sub(OTHER_OPEN_FILES).max(files.rlim_cur / 4);
    if !is_set || wanted <= possible {
        return wanted;
    }
    tracing::warn!(
        "only {} files may be open, so connections are limited to {possible}; raise `ulimit -n`",
        files.rlim_cur
    );
    possible
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
