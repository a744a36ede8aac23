//! Prints a generation's text while it is made.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail};
use joulemux_engine::{Engine, JobError, Request};
use serde_json::{Value, json};

use crate::cli::backend::{Backend, Service, refusal};
use crate::cli::{progress, report};

/// Runs a decode job, prints its text, and returns the response's JSON.
pub(super) fn run(backend: &Backend, job: &Value) -> Result<String> {
    let mut printer = Printer::default();
    let response = match backend {
        Backend::Service(service) => through_service(service, job, &mut printer),
        Backend::Local(engine) => {
            let request = Request::parse(job.to_string().as_bytes()).map_err(refused)?;
            progress::load_models(engine)?;
            backend.fabrics()?;
            here(engine, request, &mut printer)
        }
    };
    if let Ok(response) = &response {
        let response: Value = serde_json::from_str(response)?;
        let text = response["output"]["text"].as_str().unwrap_or_default();
        printer.print(text.get(printer.printed_bytes..).unwrap_or_default());
    }
    if response.is_ok() || printer.printed_bytes > 0 {
        printer.print("\n");
    }
    let response = response?;
    printer.fault.map_or(Ok(response), Err).context("cannot print the result")
}

/// The job has a thread of its own, because a fabric must not wait for a slow terminal.
fn here(engine: &Engine, request: Request, printer: &mut Printer) -> Result<String> {
    let (sender, pieces) = mpsc::channel();
    let end = sender.clone();
    let request = request.with_listener(move |piece| _ = sender.send(Some(piece.text)));
    let response = thread::scope(|scope| {
        scope.spawn(move || pieces.into_iter().map_while(|text| text).for_each(|text| printer.print(&text)));
        let response = engine.run(request);
        let _ = { end }.send(None);
        response
    });
    Ok(serde_json::to_string(&response.map_err(refused)?)?)
}

/// `/v1/completions` takes a job's fields, and is the route that streams.
fn through_service(service: &Service, job: &Value, printer: &mut Printer) -> Result<String> {
    let mut completion = job.clone();
    (completion["op"], completion["stream"]) = (Value::Null, json!(true));
    let body = service.post_for_stream("/v1/completions", &completion.to_string())?;
    for line in BufReader::new(body.into_reader()).lines() {
        let line = line.context("the service's answer broke off")?;
        let Some(data) = line.strip_prefix("data: ") else { continue };
        let chunk: Value = serde_json::from_str(data)?;
        if let Some(error) = chunk.get("error") {
            return Err(refusal(&report::text(&error["code"]), &report::text(&error["message"])));
        }
        printer.print(chunk["choices"][0]["text"].as_str().unwrap_or_default());
        if let Some(id) = chunk["receipt_id"].as_str() {
            return service.get(&format!("/v1/jobs/{id}"));
        }
    }
    bail!("the service's answer broke off")
}

fn refused(error: JobError) -> anyhow::Error {
    refusal(error.code, &error.detail)
}

/// A reader that has seen enough is no fault, and the job still ends with its receipt.
#[derive(Default)]
struct Printer {
    printed_bytes: usize,
    fault: Option<io::Error>,
}

impl Printer {
    fn print(&mut self, text: &str) {
        self.printed_bytes += text.len();
        let written = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
        self.fault = self.fault.take().or(written.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe));
    }
}
