//! The log, on stderr. A service never waits for it: a full pipe would stop every request.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stderr, Write};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use clap::ValueEnum;
use joulemux_util::spawn_named;
use joulemux_util::thread::thread_name;
use serde::Deserialize;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

const MAX_QUEUED_LINES: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Lines gather for this long, so that a busy service does not wake the writer for each.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

static FORMAT: OnceLock<Format> = OnceLock::new();
/// Only a service has a queue, and a worker that writes it out.
static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
static WORKER: Mutex<Option<WorkerGuard>> = Mutex::new(None);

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

/// Whose log it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Process {
    Command,
    Service,
}

pub(super) fn start(Options { format, level }: Options, process: Process) {
    FORMAT.get_or_init(|| format);
    if process == Process::Service {
        QUEUE.get_or_init(start_worker);
    }
    let level = match (level, process) {
        (Some(Level::Error), _) => tracing::Level::ERROR,
        (Some(Level::Warn), _) | (None, Process::Command) => tracing::Level::WARN,
        (Some(Level::Info), _) | (None, Process::Service) => tracing::Level::INFO,
        (Some(Level::Debug), _) => tracing::Level::DEBUG,
    };
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(|| StderrWriter);
    match format {
        Format::Auto | Format::Text if process == Process::Command => log.without_time().init(),
        Format::Text => log.init(),
        Format::Auto if io::stderr().is_terminal() => log.init(),
        Format::Auto | Format::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
}

fn start_worker() -> NonBlocking {
    let stderr = BatchedStderr { buffer: BufWriter::new(io::stderr()), reported_drops: 0 };
    let builder = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_QUEUED_LINES);
    let (queue, worker) = builder.thread_name(&thread_name("stderr")).finish(stderr);
    *WORKER.lock().unwrap() = Some(worker);
    queue
}

pub(super) fn is_only_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Says something that is meant for a person, whatever the log's level.
pub(super) fn announce(text: impl Display) {
    if is_only_json() { tracing::info!("{text}") } else { write_line(format!("{text}\n").as_bytes()) }
}

pub(super) fn fatal(error: &anyhow::Error) {
    if is_only_json() { tracing::error!("{error:#}") } else { write_line(format!("error: {error:#}\n").as_bytes()) }
}

/// Waits for the queued lines to be written, unless nobody reads them. Later lines are lost.
pub(super) fn flush() {
    let Some(worker) = WORKER.lock().unwrap().take() else { return };
    let (flushed, wait) = mpsc::channel();
    // If the queue is full, the guard says so on stdout, which may be the same unread pipe.
    let _ = spawn_named("flush", move || {
        drop(worker);
        flushed.send(())
    });
    let _ = wait.recv_timeout(FLUSH_TIMEOUT);
}

/// A log that cannot be written is no reason to fail.
fn write_line(line: &[u8]) {
    let _ = match QUEUE.get() {
        Some(queue) => queue.clone().write_all(line),
        None => io::stderr().write_all(line),
    };
}

/// The subscriber's writer. Each write is one whole line.
struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write_line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The worker's writer, which it flushes whenever the queue is empty.
struct BatchedStderr {
    buffer: BufWriter<Stderr>,
    reported_drops: usize,
}

impl Write for BatchedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.buffer.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        // The worker would print this error to stderr, and panic since that fails too.
        let _ = self.buffer.flush();
        let drops = QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines());
        if drops > self.reported_drops {
            let lines = drops - self.reported_drops;
            tracing::warn!(lines, "log lines were dropped, because stderr was read too slowly");
            self.reported_drops = drops;
        }
        std::thread::sleep(BATCH_INTERVAL);
        Ok(())
    }
}
