//! `joulemux serve`.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use joulemux_engine::{Config, Desk, Engine};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::backend::address_file;
use super::settings::Settings;
use super::{UsageError, devices, progress};
use crate::http;

const DEFAULT_PORT: u16 = 7878;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A loopback address; port 0 picks a free one [default: 127.0.0.1:7878]
    #[arg(long, env = "JOULEMUX_LISTEN", value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Serve this Hugging Face id, folder or synthetic model; may be repeated
    #[arg(long = "model", env = "JOULEMUX_MODEL", value_name = "NAME", value_delimiter = ',')]
    models: Vec<String>,
    /// KV memory that each model may keep for later prompts [default: 32, or an eighth of its weights]
    #[arg(long, env = "JOULEMUX_PREFIX_CACHE_MIB", value_name = "MIB")]
    prefix_cache_mib: Option<u32>,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.replace("localhost", "127.0.0.1").parse().map_err(|_| "expected an address and a port, such as 127.0.0.1:7878")
}

pub(super) fn serve(settings: Settings, args: Args) -> Result<()> {
    let address = args.listen.or(settings.listen).unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    if !address.ip().is_loopback() {
        let cause = format!("{address} is not a loopback address, and the service has no authentication");
        return Err(UsageError(format!("{cause}; listen on 127.0.0.1, behind a proxy that has")).into());
    }
    let mut config = settings.engine;
    config.calibrate_when_idle = true;
    config.prefix_cache_bytes = args.prefix_cache_mib.or(settings.prefix_cache_mib).map(|mib| u64::from(mib) << 20);
    config.models = if args.models.is_empty() { settings.served_models } else { args.models };

    let runtime = tokio::runtime::Builder::new_multi_thread().thread_name("jmx-http").enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(address));
    let listener = listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    let url = format!("http://{}", listener.local_addr()?);
    let (engine, address_file) = (Arc::new(Engine::start(config.clone())?), address_file(&config.data_dir));
    fs::write(&address_file, &url).with_context(|| format!("cannot write {}", address_file.display()))?;

    let ended = runtime.block_on(answer_requests(listener, Arc::clone(&engine), url, config));
    // An address that cannot be removed does no harm: commands check whose it is.
    let _ = fs::remove_file(address_file);
    let status = ended.map_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0);
    // SAFETY: `_exit` only ends the process, and every answered job is already durable. A normal
    // exit would either wait for a download or a fabric's first tests, or unload drivers under them.
    unsafe { libc::_exit(status) }
}

/// Serves until a signal, then finishes the requests in flight unless a second one comes.
async fn answer_requests(listener: TcpListener, engine: Arc<Engine>, url: String, config: Config) -> Result<()> {
    let (mut first, mut second) = (Signals::new()?, Signals::new()?);
    eprintln!("listening on {url}");
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let desk = Arc::new(Desk::open(Arc::clone(&engine))?);
    let server = axum::serve(listener, http::router(http::Service::new(desk))).with_graceful_shutdown(async move {
        first.next().await;
        eprintln!("stopping after the requests in flight; signal again to stop now");
    });
    let start_up = tokio::task::spawn_blocking(move || start_up(&engine, &url, &config));
    tokio::select! {
        served = server => Ok(served?),
        Ok(Err(error)) = start_up => Err(error),
        () = async { second.next().await; second.next().await } => Ok(()),
    }
}

fn start_up(engine: &Engine, url: &str, config: &Config) -> Result<()> {
    progress::load_models(engine)?;
    engine.wait_for_fabrics();
    eprintln!("\n{}\n", devices::describe(&engine.fabrics()));
    engine.place_models()?;
    engine.check_ready()?;
    let job = match config.models.first() {
        Some(name) => format!(
            r#"{{"op": "decode", "model": {}, "prompt": "Why is the sky blue?", "chat": true, "max_tokens": 96}}"#,
            Value::from(&**name)
        ),
        None => {
            let matrix = |data| format!(r#"{{"dtype": "int8", "shape": [2, 2], "data": {data}}}"#);
            format!(r#"{{"op": "gemm", "a": {}, "b": {}}}"#, matrix("[1, 2, 3, 4]"), matrix("[5, 6, 7, 8]"))
        }
    };
    let (program, data) = (std::env::args().next().unwrap_or("joulemux".into()), config.data_dir.to_string_lossy());
    let [job, program, data] = [&*job, &program, &data].map(shell_word);
    eprintln!(
        "ready; try:\n\n  curl -s {url}/v1/jobs -d {job} | tee job.json\n\nthen check its receipt offline:\n\n  \
         {program} keys export trust --data {data}\n  {program} verify job.json --trust trust\n"
    );
    Ok(())
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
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
