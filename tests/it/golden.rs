//! What users see of the API and the commands, held against the scripts in `tests/golden`.
//!
//! A script's lines are steps, and the indented lines under a step are what it gives, with volatile values masked.
//! Each response must also fit `/openapi.json`.
//! After adding a step or changing an output on purpose, record the scripts again and read their diff:
//!
//! ```sh
//! JOULEMUX_TEST_RECORD=1 cargo test --test it golden
//! ```
//!
//! | Step | Does |
//! |---|---|
//! | `serve ARGUMENTS` | Starts the service |
//! | `METHOD PATH [-H NAME:VALUE]... [BODY or @FILE]` | Sends a request |
//! | `status METHOD ...` | The same, but shows only the status |
//! | `await PATH` | Polls a job until it has ended |
//! | `joulemux ARGUMENTS` | Runs a command |
//! | `set NAME TEXT`, `take NAME POINTER` | Defines `$NAME` as a text, or as a value of the last output |
//! | `save FILE`, `write FILE TEXT` | Writes the last output, or a text |
//! | `routes` | Lists the operations of `/openapi.json` |
//!
//! `<<3*ab>>` in a step stands for `ababab`. In an output, `#` is a masked number, `*` is a masked text, and `^` is
//! the value that this field had when it was last shown.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use joulemux_testing::need;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

use crate::support::{Machine, Service, eventually, statement};

const HEADERS: [&str; 13] = [
    "allow",
    "cache-control",
    "content-security-policy",
    "content-type",
    "idempotent-replayed",
    "location",
    "preference-applied",
    "referrer-policy",
    "retry-after",
    "vary",
    "www-authenticate",
    "x-accel-buffering",
    "x-should-retry",
];

/// Fields whose values depend on the machine, the moment or chance.
const VOLATILE_ENDINGS: [&str; 6] = ["_uj", "_us", "_ns", "_mw", "_percent", "_at"];
const VOLATILE: &str = "created salt device driver kernel_digest host_cores software version origin log_key pem sig \
    keyid hint keyId rawBytes logIndex log_index treeSize rootHash envelope canonicalizedBody first_index \
    last_index key_id signer_key runs samples throughput start baseUrl entries next_cursor checkpoint \
    tokens_per_second size cases corpus_digest";
/// Fields that come and go with timings.
const UNSTEADY: [&str; 5] = ["chance", "alternatives", "then", "borrowed_power", "load_uj"];
/// Lists whose length depends on timings. Only the first item is shown.
const UNSTEADY_LISTS: [&str; 2] = ["costs", "history"];
/// Large values that mostly repeat.
const REPEATED: [&str; 9] = [
    "route",
    "energy",
    "fabrics",
    "policy",
    "sha256",
    "verificationMaterial",
    "dsseEnvelope",
    "trusted_root",
    "timing",
];

#[test]
fn jobs() {
    check("jobs");
}

#[test]
fn openai() {
    check("openai");
}

#[test]
fn bad_requests() {
    check("bad-requests");
}

#[test]
fn service_and_commands() {
    check("service");
}

fn check(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/golden/{name}.txt"));
    let script = fs::read_to_string(&path).unwrap();
    let mut session = Session::new();
    let mut recording = String::new();
    let mut differences = String::new();
    let mut lines = script.lines().peekable();
    while let Some(step) = lines.next() {
        let mut expected = String::new();
        while let Some(line) = lines.next_if(|line| line.starts_with("  ")) {
            expected += &format!("{line}\n");
        }
        let actual: String = session.run(step).lines().map(|line| format!("  {line}\n")).collect();
        if actual != expected {
            differences += &format!("{step}\nexpected:\n{expected}actual:\n{actual}\n");
        }
        recording += &format!("{step}\n{actual}");
    }
    if std::env::var_os("JOULEMUX_TEST_RECORD").is_some() {
        fs::write(path, recording).unwrap();
    } else {
        assert!(differences.is_empty(), "{} differs:\n\n{differences}", path.display());
    }
    check_against_description(&session.machine, session.description(), &session.responses);
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    fn content_type(&self) -> &str {
        self.header("content-type").unwrap_or_default()
    }

    fn json_values(&self) -> Vec<Value> {
        match self.content_type() {
            "application/json" | "application/problem+json" => vec![serde_json::from_slice(&self.body).unwrap()],
            "text/event-stream" => {
                let events = events(str::from_utf8(&self.body).unwrap()).filter(|&data| data != "[DONE]");
                events.map(|data| serde_json::from_str(data).unwrap()).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The data of each server-sent event.
fn events(text: &str) -> impl Iterator<Item = &str> {
    let events = text.split_terminator("\n\n").filter(|event| !event.starts_with(':'));
    events.map(|event| event.strip_prefix("data: ").unwrap())
}

struct Session {
    service: Option<Service>,
    machine: Machine,
    variables: BTreeMap<String, String>,
    last_output: Vec<u8>,
    last_shown: BTreeMap<String, Value>,
    problem_statuses: BTreeSet<u16>,
    /// Every JSON body and stream event so far, with its request.
    responses: Vec<Value>,
}

impl Session {
    fn new() -> Self {
        let machine = Machine::without_drivers()
            .with("JOULEMUX_NO_IDLE_CALIBRATION", "true")
            .with("JOULEMUX_CACHE", "cache")
            .with("JOULEMUX_FABRIC", "cpu")
            .with("JOULEMUX_THREADS", "1");
        machine.write_matrix("a.npy", &[1, 2, 3, 4]);
        let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/8c39b92/models");
        std::os::unix::fs::symlink(models, machine.path("models")).unwrap();
        Self {
            service: None,
            machine,
            variables: BTreeMap::new(),
            last_output: Vec::new(),
            last_shown: BTreeMap::new(),
            problem_statuses: BTreeSet::new(),
            responses: Vec::new(),
        }
    }

    fn run(&mut self, step: &str) -> String {
        let step = self.expand(step);
        let (verb, rest) = first_word(&step);
        let (name, text) = first_word(rest);
        match verb {
            "" | "#" => {}
            "serve" => {
                self.service = None;
                let service = self.machine.serve(rest);
                self.variables.insert("url".into(), service.url.clone());
                self.service = Some(service);
            }
            "set" => _ = self.variables.insert(name.into(), text.into()),
            "take" => {
                let output: Value = serde_json::from_slice(&self.last_output).unwrap();
                let value = output.pointer(text).and_then(Value::as_str).unwrap_or_else(|| panic!("{step}: {output}"));
                self.variables.insert(name.into(), value.into());
            }
            "save" => fs::write(self.machine.path(name), &self.last_output).unwrap(),
            "write" => fs::write(self.machine.path(name), text).unwrap(),
            "await" => eventually(name, || {
                let has_ended = !self.send(&format!("GET {name}")).headers.contains_key("retry-after");
                has_ended.then_some(())
            }),
            "status" => return self.send(rest).status.to_string(),
            "routes" => return operations(&self.description()),
            "joulemux" => return self.run_command(rest),
            _ => {
                let reply = self.send(&step);
                return self.show_reply(&reply);
            }
        }
        String::new()
    }

    fn description(&self) -> Value {
        self.service.as_ref().unwrap().get_json("/openapi.json")
    }

    fn expand(&self, step: &str) -> String {
        let mut step = step.to_owned();
        for (name, value) in self.variables.iter().rev() {
            step = step.replace(&format!("${name}"), value);
        }
        while let Some((before, rest)) = step.split_once("<<") {
            let (repetition, after) = rest.split_once(">>").unwrap();
            let (count, text) = repetition.split_once('*').unwrap();
            step = [before, &text.repeat(count.parse().unwrap()), after].concat();
        }
        step
    }

    fn send(&mut self, step: &str) -> Reply {
        let service = self.service.as_ref().unwrap();
        let (method, rest) = first_word(step);
        let (path, mut rest) = first_word(rest);
        let mut request = Request::builder().method(method).uri(format!("{}{path}", service.url));
        while let Some(header) = rest.strip_prefix("-H ") {
            let (header, after) = first_word(header);
            let (name, value) = header.split_once(':').unwrap();
            request = request.header(name, value.replace("%20", " "));
            rest = after;
        }
        let response = match rest.strip_prefix('@') {
            Some(file) => service.agent.run(request.body(fs::read(self.machine.path(file)).unwrap()).unwrap()),
            None if method == "POST" => service.agent.run(request.body(rest).unwrap()),
            None => service.agent.run(request.body(()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        self.last_output = body.read_to_vec().unwrap();
        let reply = Reply { status: head.status.as_u16(), headers: head.headers, body: self.last_output.clone() };
        let content_type = reply.content_type();
        for body in reply.json_values() {
            let status = reply.status;
            self.responses.push(
                json!({"method": method, "path": path, "status": status, "content_type": content_type, "body": body}),
            );
        }
        reply
    }

    fn run_command(&mut self, arguments: &str) -> String {
        let output = self.machine.command(arguments).output().unwrap();
        let mut shown = format!("exit {}\n", output.status.code().unwrap());
        let stdout = String::from_utf8(output.stdout).unwrap();
        if arguments.contains("--json") && !stdout.is_empty() {
            shown += &self.show_json(&stdout);
        } else if !output.status.success() {
            shown += &mask_text(String::from_utf8(output.stderr).unwrap().lines().last().unwrap());
        }
        self.last_output = stdout.into();
        shown
    }

    fn show_reply(&mut self, reply: &Reply) -> String {
        let content_type = reply.content_type();
        let is_problem = content_type == "application/problem+json";
        let is_brief = is_problem && !self.problem_statuses.insert(reply.status);
        let mut head = reply.status.to_string();
        for name in HEADERS {
            if let Some(value) = reply.header(name).filter(|&value| !(is_brief && value == content_type)) {
                head += &format!(" [{name}: {}]", mask_text(value));
            }
        }
        let text = String::from_utf8_lossy(&reply.body);
        if is_brief {
            return format!("{head} {}", brief_problem(&serde_json::from_str(&text).unwrap()));
        }
        let body = match content_type.split(';').next().unwrap() {
            "application/json" | "application/problem+json" => self.show_json(&text),
            "text/event-stream" => self.show_events(&text),
            "application/x-npy" => reply.body.escape_ascii().to_string(),
            _ if reply.header("vary").is_some() => metric_names(&text),
            _ => String::new(),
        };
        format!("{head}\n{body}")
    }

    fn show_events(&mut self, text: &str) -> String {
        let mut shown = String::new();
        for data in events(text) {
            shown += &if data == "[DONE]" { data.into() } else { self.show_json(data) };
            shown.push('\n');
        }
        shown
    }

    fn show_json(&mut self, text: &str) -> String {
        let mut value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
        let mut statements = Vec::new();
        mask("", &mut value, &mut statements);
        self.fold(&mut value);
        let mut shown = value.to_string();
        for statement in statements {
            let is_sorted =
                statement.contains(&serde_json::from_str::<Value>(&statement).unwrap()["predicate"].to_string());
            shown += if is_sorted { "\nsigned, with sorted keys: " } else { "\nsigned: " };
            shown += &self.show_json(&statement);
        }
        shown.replace("\"#\"", "#").replace("\"*\"", "*").replace("\"^\"", "^")
    }

    fn fold(&mut self, value: &mut Value) {
        if let Value::Array(items) = value {
            for item in items {
                self.fold(item);
            }
        } else if let Value::Object(fields) = value {
            for (name, field) in fields {
                let may_repeat = REPEATED.contains(&name.as_str()) && (field.is_object() || field.is_array());
                if may_repeat && self.last_shown.insert(name.clone(), field.clone()).as_ref() == Some(field) {
                    *field = json!("^");
                } else {
                    self.fold(field);
                }
            }
        }
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

/// Masks the value of the field `name`, and collects the signed statements in it.
fn mask(name: &str, value: &mut Value, statements: &mut Vec<String>) {
    if value.get("dsseEnvelope").is_some() {
        statements.push(statement(value));
        value["dsseEnvelope"]["payload"] = json!("*");
    }
    // These digests are of something salted, or of this machine.
    if let Some(Value::Array(subjects)) = value.get_mut("subject") {
        for subject in subjects.iter_mut().filter(|subject| subject["name"] != "output.npy") {
            subject["digest"]["sha256"] = json!("*");
        }
    }
    let is_volatile = VOLATILE.split_whitespace().any(|volatile| volatile == name)
        || (VOLATILE_ENDINGS.iter().any(|ending| name.ends_with(ending)) && name != "max_slowdown_percent");
    match value {
        Value::Number(_) if is_volatile => *value = json!("#"),
        Value::String(_) if is_volatile => *value = json!("*"),
        Value::String(text) => *text = mask_text(text),
        Value::Array(items) if name == "hashes" => items.clear(),
        Value::Array(items) => {
            if is_volatile || UNSTEADY_LISTS.contains(&name) {
                items.truncate(1);
            }
            for item in items {
                mask(name, item, statements);
            }
        }
        Value::Object(fields) => {
            fields.retain(|name, _| !UNSTEADY.contains(&name.as_str()));
            for (field_name, field) in fields {
                mask(if name.ends_with("_mw") { name } else { field_name }, field, statements);
            }
        }
        _ => {}
    }
}

/// Masks the key fingerprints, times, watts and durations in a text, and its ids and salts.
fn mask_text(text: &str) -> String {
    let mut words: Vec<&str> = text.split(' ').collect();
    for index in 0..words.len() {
        let word = words[index];
        let is_time = word.starts_with("20") && word.ends_with('Z');
        let has_unit = matches!(words.get(index + 1), Some(&("W" | "ms" | "ms;")));
        if word.starts_with("SHA256:") || is_time || has_unit {
            words[index] = "*";
        }
    }
    mask_ids(&words.join(" "))
}

fn mask_ids(text: &str) -> String {
    let mut masked = String::new();
    let mut rest = text;
    while let Some(start) = rest.find(|character: char| character.is_ascii_hexdigit()) {
        let length = rest[start..].bytes().take_while(u8::is_ascii_hexdigit).count();
        let (digits, after) = rest[start..].split_at(length);
        masked += &rest[..start];
        let is_volatile = length == 32 || masked.ends_with("\"salt\":\"") || after.starts_with(".joulemux.invalid");
        masked += if is_volatile { "*" } else { digits };
        rest = after;
    }
    masked + rest
}

/// The code, `param` and detail. The first problem of each status is shown whole.
fn brief_problem(problem: &Value) -> String {
    let code = problem["code"].as_str().unwrap();
    assert_eq!(problem["type"], format!("urn:joulemux:error:{code}"));
    assert_eq!(problem["error"]["code"], code);
    assert_eq!(problem["error"]["message"], problem["detail"]);
    let detail = mask_text(problem["detail"].as_str().unwrap());
    format!("{code} {} {detail:.400}", problem["error"].get("param").unwrap())
}

fn metric_names(text: &str) -> String {
    let descriptions = text.lines().filter(|line| line.starts_with("# "));
    descriptions.collect::<Vec<_>>().join("\n")
}

fn operations(document: &Value) -> String {
    let keys =
        |object: &Value| object.as_object().into_iter().flat_map(|fields| fields.keys().cloned()).collect::<Vec<_>>();
    let mut shown = String::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            shown += &format!("{method} {path} {} {}", operation["operationId"], operation["security"]);
            for parameter in operation["parameters"].as_array().into_iter().flatten() {
                shown += &format!(" {}:{}", parameter["in"].as_str().unwrap(), parameter["name"].as_str().unwrap());
            }
            shown += &format!(" takes {:?}", keys(&operation["requestBody"]["content"]));
            for (status, response) in operation["responses"].as_object().unwrap() {
                shown += &format!(" {status}{:?}", keys(&response["content"]));
            }
            shown.push('\n');
        }
    }
    shown
}

/// Holds each JSON response against the schema that `/openapi.json` gives for its route and status.
fn check_against_description(machine: &Machine, document: Value, responses: &[Value]) {
    let import = Command::new("python3").args(["-c", "import jsonschema"]).output();
    if !need("jsonschema", import.is_ok_and(|output| output.status.success())) {
        return;
    }
    let path = machine.path("responses.json");
    fs::write(&path, json!({"document": document, "responses": responses}).to_string()).unwrap();
    let checker = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/check_responses.py");
    let output = Command::new("python3").arg(checker).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
