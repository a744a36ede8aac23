//! The OpenAI-compatible routes on the wire. `tests/sdk` tries them with the official SDK.

mod folders;
mod privacy;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{Machine, Service, eventually, with};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

fn start() -> (Service, Machine) {
    let machine = Machine::without_drivers();
    (machine.serve("--model synthetic:tiny"), machine)
}

fn chat(fields: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    with(&json!({"model": "synthetic:tiny", "messages": messages, "max_tokens": 40, "seed": 7}), fields)
}

fn text(fields: Value) -> Value {
    with(&json!({"model": "synthetic:tiny", "prompt": "Hello", "seed": 7}), fields)
}

/// A generation that lasts long enough to be interrupted.
fn endless() -> Value {
    text(json!({"max_tokens": 2040, "fabric": "reference"}))
}

#[track_caller]
fn complete(service: &Service, path: &str, body: &Value) -> Value {
    let (status, answer) = service.post(path, body.to_string().as_bytes());
    assert_eq!(status, 200, "{answer}");
    answer
}

/// The data of each event, as it arrives. `[DONE]` is a null.
fn events(service: &Service, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
    let body = with(body, json!({"stream": true})).to_string();
    let response = service.agent.post(format!("{}{path}", service.url)).send(body).unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
    lines
        .filter_map(|line| Some(serde_json::from_str(&line.strip_prefix("data: ")?.replace("[DONE]", "null")).unwrap()))
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

fn list(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap()
}

fn ended_job(service: &Service, id: &Value) -> Value {
    let path = format!("/v1/jobs/{}", id.as_str().unwrap());
    eventually("the job's end", || Some(service.get_json(&path)).filter(|job| job["receipt"].is_object()))
}

#[test]
fn a_completion_is_the_job_that_it_names() {
    let (service, _machine) = start();
    let answer = complete(&service, TEXT, &text(json!({"nonce": "mine", "user": "u", "n": 1})));
    let twin = service.job(&with(&text(json!({"op": "decode"})), json!({"temperature": 1, "max_tokens": 16})));
    let usage = &answer["usage"];
    let job = ended_job(&service, &answer["id"]);
    assert_eq!((&answer["choices"][0]["text"], &job["output"]), (&twin["output"]["text"], &twin["output"]));
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"], &usage["total_tokens"]], [5, 16, 21]);
    assert_eq!([&usage["receipt_id"], &usage["energy"], &usage["steps"]], [&job["id"], &job["energy"], &job["steps"]]);
    assert_eq!(usage["digest"], twin["output"]["digest"]);
    let receipt = service.get_json(&format!("/v1/receipts/{}", answer["id"].as_str().unwrap()));
    assert_eq!(receipt["dsseEnvelope"], job["receipt"]["dsseEnvelope"]);

    assert_eq!(service.get_json("/v1/models")["data"], json!([service.get_json("/v1/models/synthetic:tiny")]));
    assert_eq!(service.get("/v1/models/other/model").0, 404);
}

#[test]
fn every_spelling_of_a_conversation_gives_the_same_answer() {
    let (service, _machine) = start();
    let digest = |fields| complete(&service, CHAT, &chat(fields))["usage"]["digest"].take();
    let plain = json!([{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Yes"}]);
    let parts = json!([{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]);
    let echoed = json!({"role": "assistant", "content": "Yes", "refusal": null, "annotations": [], "name": "n"});
    let expected = digest(json!({"messages": plain}));
    assert_eq!(digest(json!({"messages": [{"role": "developer", "content": parts}, echoed]})), expected);
    assert_eq!(digest(json!({"messages": plain, "max_tokens": null, "max_completion_tokens": 40})), expected);
    assert_eq!(digest(json!({"messages": plain, "max_tokens": 99, "max_completion_tokens": 40})), expected);
    assert_eq!(
        service.job(&chat(json!({"op": "decode", "messages": plain, "temperature": 1})))["output"]["digest"],
        expected
    );
    assert_ne!(digest(json!({"messages": plain, "seed": -7})), expected);
    assert_eq!(digest(json!({"temperature": 1e-7, "top_k": -1, "stop": [""]})), digest(json!({"top_p": 0})));

    let long = json!([{"role": "user", "content": "x".repeat(2040)}]);
    let unlimited = complete(&service, CHAT, &chat(json!({"messages": long, "max_tokens": null})));
    assert_eq!(
        (&unlimited["usage"]["total_tokens"], &unlimited["choices"][0]["finish_reason"]),
        (&json!(2048), &json!("length"))
    );
}

#[test]
fn what_other_servers_take_is_taken() {
    let (service, _machine) = start();
    let digest = |body: &Value| complete(&service, CHAT, body)["usage"]["digest"].take();
    let history = |extra| {
        let answer = with(&json!({"role": "assistant", "content": "Yes"}), extra);
        chat(json!({"messages": [answer, {"role": "user", "content": "cut \u{fffd}"}], "max_tokens": 4, "top_k": 9}))
    };
    let plain = history(json!({}));
    for body in [
        with(&plain, json!({"max_tokens": 4.0, "top_k": 9.0, "seed": 7.0, "deadline_ms": 1e6})),
        with(&plain, json!({"max_tokens": -1, "max_completion_tokens": 4})),
        with(&plain, json!({"prompt_cache_options": {"mode": "implicit"}, "keep_alive": "5m", "cache_prompt": true})),
        history(json!({"reasoning_content": "Hm.", "provider_specific_fields": {"refusal": null}})),
    ] {
        assert_eq!(digest(&body), digest(&plain), "{body}");
    }
    let (_, cut) = service.post(CHAT, plain.to_string().replace('\u{fffd}', r"\ud83d").as_bytes());
    assert_eq!(cut["usage"]["digest"], digest(&plain), "{cut}");

    let unlimited = complete(&service, TEXT, &text(json!({"prompt": "x".repeat(2020), "max_tokens": -1})));
    assert_eq!(unlimited["usage"]["completion_tokens"], 28);
    let seed = |()| complete(&service, TEXT, &text(json!({"seed": -1})))["usage"]["seed"].take();
    let [first, second, third] = [(); 3].map(seed);
    assert!(first != second && second != third && first != third, "{first} {second} {third}");
}

#[test]
fn a_prompt_over_the_context_is_refused_as_openai_refuses_it() {
    let (service, _machine) = start();
    let saying = |bytes| json!({"messages": [{"role": "user", "content": "x".repeat(bytes)}], "max_tokens": null});
    for (path, body, param, counts) in [
        (CHAT, chat(json!({"max_tokens": 2048})), "messages", "2053 tokens (5 in the prompt, 2048 in the completion)"),
        (CHAT, chat(saying(3000)), "messages", "3001 tokens"),
        (CHAT, chat(saying(600_000)), "messages", "the prompt alone"),
        (TEXT, text(json!({"prompt": ["a", "x".repeat(2040)], "max_tokens": 16})), "prompt", "2056 tokens"),
    ] {
        for stream in [false, true] {
            let (status, problem) = service.post(path, with(&body, json!({"stream": stream})).to_string().as_bytes());
            let error = &problem["error"];
            let words = "This model's maximum context length is 2048 tokens.";
            assert_eq!(json!([status, error["code"], error["param"]]), json!([400, "context_length_exceeded", param]));
            assert!([words, counts].iter().all(|part| error["message"].as_str().unwrap().contains(part)), "{error}");
        }
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_answer_and_names_each_tokens_fabric() {
    let (service, _machine) = start();
    let body = chat(json!({"fabric_schedule": ["cpu", "reference"], "logprobs": true, "top_logprobs": 2}));
    let whole = complete(&service, CHAT, &body);
    let chunks: Vec<Value> = events(&service, CHAT, &body).collect();
    let [opening, tokens @ .., last, Value::Null] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!(opening["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), whole["choices"][0]["message"]["content"]);
    assert_eq!(joined(tokens, "/fabric"), "cpureference".repeat(20));
    let logprobs = tokens.iter().map(|chunk| &chunk["choices"][0]["logprobs"]["content"][0]);
    assert!(logprobs.eq(list(&whole["choices"][0]["logprobs"]["content"])));
    assert_eq!(
        (&last["choices"][0]["finish_reason"], &last["usage"]["digest"]),
        (&json!("length"), &whole["usage"]["digest"])
    );
    assert_eq!([&last["usage"]["receipt_id"], &last["receipt_id"], &last["id"]], [&opening["id"]; 3]);

    let counted: Vec<Value> =
        events(&service, CHAT, &chat(json!({"stream_options": {"include_usage": true}}))).collect();
    let [.., finish, usage, Value::Null] = &counted[..] else { panic!("{counted:?}") };
    assert_eq!((&usage["choices"], &usage["usage"]["energy"]), (&json!([]), &finish["energy"]));
    assert_eq!(counted.iter().filter(|chunk| chunk.get("usage").is_some()).count(), 1);

    let checked: Vec<Value> = events(&service, CHAT, &chat(json!({"cross_check": true}))).collect();
    assert_eq!(checked[1]["choices"][0]["delta"]["content"], whole["choices"][0]["message"]["content"]);
}

#[test]
fn a_stop_string_never_leaks_into_a_stream() {
    let (service, _machine) = start();
    let body = text(json!({"max_tokens": 60, "temperature": 20}));
    let whole = joined(&[complete(&service, TEXT, &body)], "/choices/0/text");
    let stop: String = whole.chars().skip(20).take(4).collect();
    let never: String = whole.chars().skip(whole.chars().count() - 3).chain("never".chars()).collect();
    for (stop, expected, reason) in [(&stop, &whole[..whole.find(&stop).unwrap()], "stop"), (&never, &whole, "length")]
    {
        let chunks: Vec<Value> = events(&service, TEXT, &with(&body, json!({"stop": stop}))).collect();
        assert_eq!(joined(&chunks, "/choices/0/text"), expected);
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), reason);
    }
}

#[test]
fn a_harness_scores_a_list_of_prompts() {
    let (service, _machine) = start();
    let prompt: Vec<u32> = (0..150).map(|i| i * 7 % 128).collect();
    let greedy = complete(&service, TEXT, &text(json!({"prompt": prompt, "temperature": 0, "logprobs": 1})));
    let generated = ended_job(&service, &greedy["id"])["output"]["tokens"].take();
    let continued = [list(&json!(prompt)).clone(), list(&generated).clone()].concat();

    let prompts = [vec![json!(continued), json!("é!"), json!([9])], vec![json!("filler"); 9]].concat();
    let body = text(json!({"prompt": prompts, "max_tokens": 0, "echo": true, "logprobs": 1}));
    let answer = complete(&service, TEXT, &body);
    let scores = &answer["choices"][0]["logprobs"];
    for field in ["tokens", "token_logprobs", "top_logprobs"] {
        assert_eq!(list(&scores[field])[150..], list(&greedy["choices"][0]["logprobs"][field])[..], "{field}");
    }
    assert!(scores["token_logprobs"][0].is_null() && scores["token_logprobs"][1].as_f64().unwrap() < 0.0);
    let accented = &answer["choices"][1];
    assert_eq!((&accented["text"], &accented["logprobs"]["text_offset"]), (&json!("é!"), &json!([0, 0, 1])));
    assert_eq!(accented["logprobs"]["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", "!"]));
    assert_eq!(answer["choices"][2]["logprobs"]["token_logprobs"], json!([null]));

    let own = |pointer: &str| {
        list(&answer["choices"]).iter().map(|choice| choice.pointer(pointer).unwrap().clone()).collect::<Vec<_>>()
    };
    assert_eq!(own("/index"), (0..12).collect::<Vec<_>>());
    assert_eq!(&own("/usage/receipt_id"), list(&answer["usage"]["receipt_ids"]));
    let energy_uj: u64 = own("/usage/energy/above_idle_uj").iter().map(|part| part.as_u64().unwrap()).sum();
    assert_eq!(
        [&answer["usage"]["energy"]["above_idle_uj"], &answer["usage"]["total_tokens"]],
        [energy_uj, 166 + 3 + 1 + 54]
    );
    let chunks: Vec<Value> = events(&service, TEXT, &body).collect();
    assert!(chunks.iter().any(|chunk| chunk["choices"][0]["logprobs"] == *scores));
    assert_eq!((chunks.len(), &chunks[11]["usage"]["total_tokens"]), (13, &answer["usage"]["total_tokens"]));
}

#[test]
fn what_cannot_be_done_is_refused_by_name_before_any_stream() {
    let (service, _machine) = start();
    let message = |message: Value| chat(json!({"messages": [message]}));
    for (path, body, status, cause) in [
        (CHAT, chat(json!({"n": 2})), 422, "n: "),
        (CHAT, chat(json!({"tools": [{"type": "function"}]})), 422, "tools: "),
        (CHAT, chat(json!({"frequency_penalty": 0.5})), 422, "frequency_penalty: "),
        (CHAT, chat(json!({"response_format": {"type": "json_object"}})), 422, "response_format: "),
        (CHAT, chat(json!({"temprature": 0})), 422, "temprature: "),
        (CHAT, chat(json!({"top_logprobs": 3})), 422, "top_logprobs: "),
        (CHAT, chat(json!({"max_tokens": 0})), 422, "max_tokens: "),
        (CHAT, chat(json!({"max_tokens": -2})), 422, "max_tokens: "),
        (CHAT, chat(json!({"max_tokens": 4.5})), 422, "max_tokens: "),
        (CHAT, chat(json!({"stop_token_ids": [256]})), 422, "stop_token_ids[0] is 256"),
        (CHAT, chat(json!({"store": "no"})), 422, "store: "),
        (CHAT, chat(json!({"fabric": "cuda"})), 422, "fabric_unavailable"),
        (CHAT, chat(json!({"model": "gpt-4"})), 404, "gpt-4"),
        (CHAT, chat(json!({"messages": []})), 422, "messages is empty"),
        (CHAT, message(json!({"role": "tool", "content": "1"})), 422, "messages[0].role"),
        (CHAT, message(json!({"role": "user", "content": [{"type": "image_url"}]})), 422, "image_url"),
        (CHAT, message(json!({"role": "assistant", "tool_calls": [{}]})), 422, "messages[0].tool_calls"),
        (CHAT, text(json!({})), 422, "messages: "),
        (TEXT, text(json!({"suffix": "end"})), 422, "suffix: "),
        (TEXT, text(json!({"logprobs": 21})), 422, "logprobs: "),
        (TEXT, text(json!({"prompt": []})), 422, "prompt is empty"),
        (TEXT, text(json!({"prompt": [1, 256]})), 422, "prompt[1] is 256"),
        (TEXT, text(json!({"prompt": vec!["a"; 257]})), 422, "prompt: "),
        (TEXT, text(json!({"prompt": vec!["a"; 99], "max_tokens": 2000, "logprobs": 20})), 413, "logprobs: "),
    ] {
        for stream in [false, true] {
            let (got, problem) = service.post(path, with(&body, json!({"stream": stream})).to_string().as_bytes());
            assert!(got == status && problem["error"].to_string().contains(cause), "{body}: {problem}");
        }
    }
    let (status, problem) = service.post(TEXT, text(json!({"prompt": [[1], [999], [2]]})).to_string().as_bytes());
    assert_eq!((status, &problem["code"]), (422, &json!("invalid")), "{problem}");
}

#[test]
fn a_client_that_leaves_stops_the_work_and_still_gets_a_receipt() {
    let (service, _machine) = start();
    let first_chunk = events(&service, TEXT, &endless()).next().unwrap();
    let streamed = ended_job(&service, &first_chunk["id"]);

    let body = endless().to_string();
    let host = service.url.trim_start_matches("http://");
    let mut socket = TcpStream::connect(host).unwrap();
    write!(socket, "POST {TEXT} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let running = eventually("the job's start", || {
        list(&service.get_json("/v1/jobs")["jobs"]).iter().find(|job| job["status"] == "running").cloned()
    });
    // A job that is cancelled before it reaches a fabric has no receipt.
    service.wait_until_busy("reference");
    drop(socket);
    for job in [streamed, ended_job(&service, &running["id"])] {
        assert_eq!(job["status"], "cancelled");
        assert!(job["output"]["tokens"].as_array().map_or(0, Vec::len) < 2040);
    }
}

#[test]
fn a_stream_that_is_cut_short_ends_with_an_error() {
    let (service, _machine) = start();
    let mut chunks = events(&service, TEXT, &endless());
    let id = chunks.next().unwrap()["id"].take();
    service.agent.delete(format!("{}/v1/jobs/{}", service.url, id.as_str().unwrap())).call().unwrap();
    assert_eq!(chunks.last().unwrap()["error"]["code"], "cancelled");
}

#[test]
fn a_retry_with_a_key_gets_the_first_answer() {
    let (service, _machine) = start();
    let send = |stream: bool, is_repeat| {
        let body = text(json!({"prompt": ["a", "b"], "seed": null, "stream": stream})).to_string();
        let request = service.agent.post(format!("{}{TEXT}", service.url));
        let mut response = request.header("Idempotency-Key", stream.to_string()).send(body).unwrap();
        assert_eq!(response.headers().contains_key("idempotent-replayed"), is_repeat);
        response.body_mut().read_to_string().unwrap()
    };
    let [first, again] = [false, true].map(|is_repeat| {
        assert!(send(true, is_repeat).ends_with("[DONE]\n\n"));
        with(&serde_json::from_str(&send(false, is_repeat)).unwrap(), json!({"created": 0}))
    });
    assert_eq!((again, list(&first["choices"]).len()), (first, 2));
}

#[test]
fn run_decode_prints_the_same_text_with_or_without_a_service() {
    let machine = Machine::without_drivers();
    let command = "run decode --model synthetic:tiny hello --max-tokens 30 --temperature 9 --seed 7";
    let expected = format!("{}\n", machine.json(command)["output"]["text"].as_str().unwrap());
    for serve_flags in [None, Some("--model synthetic:tiny")] {
        let _service = serve_flags.map(|flags| machine.serve(flags));
        for flags in ["--receipt r.json -o t.json", "--cross-check"] {
            let (text, summary) = machine.expect(0, &format!("{command} {flags}"));
            assert_eq!(text, expected);
            assert!(summary.contains("no chat template") && summary.contains("seed 7"), "{summary}");
        }
        let (text, error) = machine.expect(1, "run decode --model synthetic:tiny hello --max-tokens 9999");
        assert!(text.is_empty() && error.contains("context_length_exceeded"), "{error}");
    }
}
