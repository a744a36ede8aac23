//! The log, on stderr. A service never waits for it: a full pipe would stop every request.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use clap::ValueEnum;
use serde::Deserialize;

const MAX_QUEUED_LINES: usize = 8192;
const MAX_FLUSH_TIME: Duration = Duration::from_secs(2);
/// Lines gather for this long, so that a busy service does not wake the writer for each.
const GATHER_TIME: Duration = Duration::from_millis(10);

static FORMAT: OnceLock<Format> = OnceLock::new();
/// Only a service has one.
static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();
static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    /// Text, but JSON lines after the greeting for a service whose stderr is no terminal
    #[default]
    Auto,
    Text,
    /// A service writes nothing but JSON lines
    Json,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) format: Format,
    pub(super) level: Option<Level>,
}

enum Queued {
    Line(Vec<u8>),
    /// Dropped once all before it is written.
    Flush(SyncSender<()>),
}

pub(super) fn start(Options { format, level }: Options, is_service: bool) {
    FORMAT.get_or_init(|| format);
    if is_service {
        let (queue, lines) = mpsc::sync_channel(MAX_QUEUED_LINES);
        if std::thread::Builder::new().name("jmx-stderr".into()).spawn(move || write_out(&lines)).is_ok() {
            QUEUE.get_or_init(|| queue);
        }
    }
    let level = match level.unwrap_or(if is_service { Level::Info } else { Level::Warn }) {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(|| Stderr);
    match format {
        Format::Auto | Format::Text if !is_service => log.without_time().init(),
        Format::Text => log.init(),
        Format::Auto if io::stderr().is_terminal() => log.init(),
        Format::Auto | Format::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

pub(super) fn is_only_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Says something that is meant for a person, whatever the log's level.
pub(super) fn announce(text: impl Display) {
    if is_only_json() { tracing::info!("{text}") } else { Stderr::line(text) }
}

pub(super) fn fatal(error: &anyhow::Error) {
    if is_only_json() { tracing::error!("{error:#}") } else { Stderr::line(format_args!("error: {error:#}")) }
}

/// Waits for the queued lines to be written, unless nobody reads them.
pub(super) fn flush() {
    let (flushed, wait) = mpsc::sync_channel(0);
    if let Some(queue) = QUEUE.get() {
        std::thread::spawn(|| queue.send(Queued::Flush(flushed)));
        let _ = wait.recv_timeout(MAX_FLUSH_TIME);
    }
}

fn write_out(queue: &Receiver<Queued>) {
    for first in queue {
        std::thread::sleep(GATHER_TIME);
        let (mut text, mut flushes) = (Vec::new(), Vec::new());
        for queued in [first].into_iter().chain(queue.try_iter().take(MAX_QUEUED_LINES)) {
            match queued {
                Queued::Line(line) => text.extend(line),
                Queued::Flush(flushed) => flushes.push(flushed),
            }
        }
        let _ = io::stderr().write_all(&text);
        if let lines @ 1.. = DROPPED_LINES.swap(0, Ordering::Relaxed) {
            tracing::warn!(lines, "log lines were dropped, because stderr was read too slowly");
        }
    }
}

/// Each write is one whole line. A log that cannot be written is no reason to fail.
struct Stderr;

impl Stderr {
    fn line(text: impl Display) {
        let _ = Self.write(format!("{text}\n").as_bytes());
    }
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get().map(|queue| queue.try_send(Queued::Line(line.into()))) {
            Some(Ok(())) => {}
            Some(Err(_)) => _ = DROPPED_LINES.fetch_add(1, Ordering::Relaxed),
            None => _ = io::stderr().write_all(line),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
