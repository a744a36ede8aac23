//! What one caller can make the service hold, and what a refusal leaves behind.

use serde_json::{Value, json};

use crate::support::{Machine, Service, decode, gemm, wait_until, with};

const JOBS: &str = "/v1/jobs";
const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const ASYNC: (&str, &str) = ("prefer", "respond-async");

fn start(flags: &str) -> (Service, Machine) {
    let machine = Machine::without_drivers();
    (machine.serve(&format!("--model synthetic:tiny {flags}")), machine)
}

fn key(name: &str) -> Option<(&str, &str)> {
    Some(("idempotency-key", name))
}

#[track_caller]
fn expect(service: &Service, status: u16, path: &str, header: Option<(&str, &str)>, body: &Value) -> Value {
    let mut request = service.agent.post(format!("{}{path}", service.url));
    if let Some((name, value)) = header {
        request = request.header(name, value);
    }
    let mut response = request.send(body.to_string()).unwrap();
    let answer: Value = serde_json::from_slice(&response.body_mut().read_to_vec().unwrap()).unwrap();
    assert_eq!(response.status(), status, "{answer}");
    answer
}

fn text(prompt: Value) -> Value {
    json!({"model": "synthetic:tiny", "prompt": prompt, "max_tokens": 1, "logprobs": false})
}

#[test]
fn kv_rows_and_inline_operands_count_against_the_memory() {
    // A position takes 520 bytes, so this holds 2,016 of the context's 2,048.
    let (service, _machine) = start("--max-job-memory-mib 1");
    expect(&service, 413, JOBS, None, &decode(2020));
    assert_eq!(expect(&service, 422, JOBS, None, &decode(3000))["code"], "context_length_exceeded");
    let chat = json!({"model": "synthetic:tiny", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true});
    assert_eq!(expect(&service, 200, CHAT, None, &chat)["usage"]["completion_tokens"], 2016 / 16);

    let inline = gemm("int8", 1, 16_000, 1);
    let long = json!({"ignore_eos": true, "fabric": "reference"});
    let running = expect(&service, 202, JOBS, Some(ASYNC), &with(&decode(2000), long));
    wait_until("a refusal", || service.post("/v1/route", inline.to_string().as_bytes()).0 == 429);
    expect(&service, 429, JOBS, None, &inline);
    expect(&service, 429, JOBS, None, &decode(1000));
    let waiting = expect(&service, 202, JOBS, Some(ASYNC), &with(&decode(1), json!({"prompt": vec![1; 600]})));
    let hollow = json!({"op": "softmax", "x": {"dtype": "float32", "shape": [1, 2], "data": [1]}});
    expect(&service, 422, JOBS, None, &hollow);

    let path = |job: &Value| format!("{JOBS}/{}", job["id"].as_str().unwrap());
    service.agent.delete(format!("{}{}", service.url, path(&running))).call().unwrap();
    wait_until("the waiting job", || service.get_json(&path(&waiting))["status"] == "succeeded");
    let spelled_out = with(&gemm("int8", 120, 1, 120), json!({"output": "data"}));
    assert_eq!(expect(&service, 200, JOBS, key("k"), &spelled_out)["output"]["data"].as_array().unwrap().len(), 14_400);
}

#[test]
fn a_generation_that_was_shortened_to_fit_the_memory_replays() {
    let (service, machine) = start("--max-job-memory-mib 1");
    let job = with(&decode(2000), json!({"fit_context": true}));
    std::fs::write(machine.path("job.json"), job.to_string()).unwrap();
    std::fs::write(machine.path("answer.json"), service.job(&job).to_string()).unwrap();
    machine.expect(0, "keys export trust");
    machine.expect(0, "replay answer.json job.json --trust trust");
}

#[test]
fn input_that_would_swell_is_refused_unparsed() {
    let (service, _machine) = start("");
    let objects = |count| json!({"k": vec![json!({"": 0}); count]});
    expect(&service, 413, TEXT, None, &with(&text(json!("a")), json!({"metadata": objects(40_000)})));
    expect(&service, 413, JOBS, None, &with(&decode(1), json!({"chat_template_kwargs": objects(40_000)})));
    expect(
        &service,
        413,
        TEXT,
        None,
        &with(&text(json!(vec!["a"; 256])), json!({"chat_template_kwargs": objects(500)})),
    );
    let rows = json!({"dtype": "float32", "shape": [70_000, 1], "data": vec![[0]; 70_000]});
    expect(&service, 200, "/v1/route", None, &json!({"op": "softmax", "x": rows}));

    let long = format!("'{}'", "x".repeat(1024));
    for (extra, is_taken) in [("0", true), ("{0: 0}", false), ("((0,),)", false), ("[[0]]", false), (&long, false)] {
        let header = format!("{{'descr': '|i1', 'fortran_order': False, 'shape': (1, 1), 'x': {extra}}}\n");
        let file = [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), &[1]].concat();
        let (status, answer) = service.post("/v1/tensors", &file);
        assert!(if is_taken { status < 300 } else { answer["code"] == "malformed" }, "{extra}: {answer}");
    }
}

#[test]
fn stored_answers_give_way_unless_they_were_promised() {
    let (service, _machine) = start("--max-answers-mib 1");
    let large = with(&decode(1), json!({"prompt": vec![1; 300], "score_prompt": true, "logprobs": 20}));
    let status_of = |job: &Value| service.get(&format!("{JOBS}/{}", job["id"].as_str().unwrap())).0;
    let kept = expect(&service, 200, JOBS, key("first"), &large);
    let unkept = service.job(&large);
    assert_eq!(status_of(&unkept), 200);
    let is_refused = |index: &u32| {
        let request = service.agent.post(format!("{}{JOBS}", service.url)).header("idempotency-key", index.to_string());
        request.send(large.to_string()).unwrap().status() == 429
    };
    assert!((0..40).find(is_refused).is_some());
    assert_eq!([&kept, &unkept].map(status_of), [200, 404]);
    expect(&service, 429, JOBS, Some(ASYNC), &decode(1));
    assert_eq!(expect(&service, 200, JOBS, key("first"), &large), kept);
    assert_eq!(status_of(&service.job(&decode(1))), 200);
}

#[test]
fn a_list_of_prompts_is_refused_whole_and_its_key_covers_all_of_it() {
    let (service, _machine) = start("");
    let jobs = || service.get_json(JOBS)["jobs"].as_array().unwrap().len();
    let refusal = expect(&service, 422, TEXT, key("k"), &text(json!(["a", "", "c"])));
    assert!(refusal["detail"].as_str().unwrap().starts_with("prompt[1]: "), "{refusal}");
    expect(&service, 200, TEXT, key("k"), &text(json!(["a"])));
    expect(&service, 422, TEXT, key("k"), &text(json!(["a", "b"])));
    assert_eq!(jobs(), 1);

    for name in ["j", "j#1", &"j".repeat(255)] {
        expect(&service, 200, TEXT, key(name), &text(json!(["a", "b"])));
    }
    assert_eq!(jobs(), 7);
}

#[test]
fn harmless_spellings_and_a_hangup_are_taken_and_a_wrong_word_gets_the_choices() {
    let (service, _machine) = start("");
    service.signal("-HUP");
    let answer = |messages: Value| {
        let chat = json!({"model": "synthetic:tiny", "messages": messages, "max_tokens": 4, "seed": 7});
        expect(&service, 200, CHAT, None, &chat)["choices"].take()[0]["message"].take()
    };
    assert_eq!(
        answer(
            json!([{"role": "assistant", "content": null, "type": "message"}, {"role": "user", "content": "a", "type": "text"}])
        ),
        answer(json!([{"role": "assistant", "content": ""}, {"role": "user", "content": "a"}]))
    );
    for (job, choice) in [(json!({"op": null}), "`softmax`"), (json!({"op": "gemm", "output": 1}), "`base64`")] {
        let refusal = expect(&service, 422, JOBS, None, &job);
        assert!(refusal["detail"].as_str().unwrap().contains(choice), "{refusal}");
    }
    wait_until("the note", || service.log().contains("the models stay as they are"));
}
