//! Prints a generation's text while it is made.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail};
use joulemux_engine::{Engine, Job, TokenSink};
use joulemux_jobs::{Limits, run_directly};
use joulemux_protocol::{JobBody, JobError, JobOutput, JobResponse};
use joulemux_util::spawn_named_scoped;

use crate::cli::backend::Backend;
use crate::cli::client::ServiceClient;
use crate::cli::error::ApiError;
use crate::cli::io::printed;
use crate::cli::report;
use crate::http::openai::{ChoiceContent, CompletionRequest, StreamEvent};

const BROKE_OFF: &str = "the service's answer broke off";

/// Runs a decode job, and prints its text.
pub(super) fn run(backend: &Backend, body: JobBody, limits: &Limits) -> Result<JobResponse> {
    let mut printer = Printer { printed_bytes: 0, outcome: Ok(()) };
    let response = match backend {
        Backend::Local(engine) => run_locally(engine, limits, backend.local_job(body)?, &mut printer),
        Backend::Service(client) => run_through_service(client, body, &mut printer),
    };
    // A cross-checked job streams nothing, and a cancelled one may have held some text back.
    if let Ok(JobResponse { output: JobOutput::Decode(output), .. }) = &response {
        printer.print(output.text.get(printer.printed_bytes..).unwrap_or_default());
    }
    if response.is_ok() || printer.printed_bytes > 0 {
        printer.print("\n");
    }
    let response = response?;
    printed(printer.outcome)?;
    Ok(response)
}

/// The text is printed by a thread of its own, because a fabric must not wait for a slow terminal.
fn run_locally(engine: &Engine, limits: &Limits, mut job: Job, printer: &mut Printer) -> Result<JobResponse> {
    // A fabric may keep the sink for longer than the job, so the end is a message too.
    let (sender, texts) = mpsc::channel();
    let sink_sender = sender.clone();
    job.sink = Some(TokenSink::new(move |event| _ = sink_sender.send(Some(event.text))));
    thread::scope(move |scope| {
        spawn_named_scoped(scope, "print", move || {
            while let Ok(Some(text)) = texts.recv() {
                printer.print(&text);
            }
        })?;
        let response = run_directly(engine, limits, job);
        let _ = sender.send(None);
        Ok(response.map_err(ApiError)?)
    })
}

/// `/v1/completions` is the route that streams.
fn run_through_service(client: &ServiceClient, body: JobBody, printer: &mut Printer) -> Result<JobResponse> {
    let events = client.post_for_stream("/v1/completions", &CompletionRequest::streamed(body))?;
    for line in BufReader::new(events.into_reader()).lines() {
        let line = line.context(BROKE_OFF)?;
        let Some(data) = line.strip_prefix("data: ") else { continue };
        let chunk = match serde_json::from_str(data)? {
            StreamEvent::Chunk(chunk) => chunk,
            StreamEvent::Error { error } => {
                bail!(ApiError(JobError::new(error.code, report::printable(&error.message))))
            }
        };
        for choice in &chunk.choices {
            if let ChoiceContent::Text(text) = &choice.content {
                printer.print(text);
            }
        }
        if let Some(id) = &chunk.receipt_id {
            return client.get(&format!("/v1/jobs/{id}"));
        }
    }
    bail!(BROKE_OFF)
}

/// It keeps its first error for later, so that the job still ends with its receipt.
struct Printer {
    printed_bytes: usize,
    outcome: io::Result<()>,
}

impl Printer {
    fn print(&mut self, text: &str) {
        self.printed_bytes += text.len();
        if self.outcome.is_ok() {
            let mut stdout = io::stdout();
            self.outcome = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
        }
    }
}
