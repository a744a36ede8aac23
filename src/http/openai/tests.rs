//! Properties of the two request parsers: OpenAI's form, and the job that it becomes.

use joulemux_engine::{JobError, Request};
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::jobs_of;
use super::request::{Api, Completion};

const FIELDS: &str = "model prompt messages max_tokens max_completion_tokens temperature top_p top_k seed stop echo \
    logprobs top_logprobs stream stream_options n tools chat chat_template_kwargs fabric fabric_schedule exclude \
    objective deadline_ms max_slowdown cross_check measure nonce score_prompt fit_context op a output store \
    stop_token_ids user cache_salt cache_prompt model_defaults";

fn any_json() -> impl Strategy<Value = Value> {
    let words = || select(vec!["", "cpu", "user", "text", "type", "role", "content", "7", "é\u{0}"]);
    let numbers = select(vec![0.0, -0.0, 1e-300, 0.5, 1.0, -1.0, 21.0, 4294967296.0, 1e300]);
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(|flag| json!(flag)),
        prop_oneof![-2..25i64, any::<i64>()].prop_map(Value::from),
        numbers.prop_map(Value::from),
        words().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((words(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn sound_body() -> impl Strategy<Value = Value> {
    let content = json!([{"type": "text", "text": "hi"}]);
    select(vec![
        json!({"model": "m", "prompt": "hi", "seed": 7}),
        json!({"model": "m", "prompt": [[1, 2], [3]], "max_tokens": 0, "echo": true, "logprobs": 1}),
        json!({"model": "m", "messages": [{"role": "developer", "content": content}], "stop": ["x"]}),
    ])
}

fn parse_all(body: &[u8]) -> Result<(), JobError> {
    parse_jobs(jobs_of(body)?)
}

fn parse_jobs(jobs: Vec<Value>) -> Result<(), JobError> {
    jobs.iter().try_for_each(|job| Request::parse(job.to_string().as_bytes()).map(drop))
}

/// The fault is the sender's, and the message names the field or one that it clashes with.
fn blames(outcome: Result<(), JobError>, field: &str) -> bool {
    outcome.err().is_none_or(|error| {
        let related = [field, "prompt", "messages", "logprobs", " is missing"];
        ["invalid", "too_large"].contains(&error.code) && related.iter().any(|name| error.detail.contains(name))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_value_in_any_field_is_taken_or_refused_by_name(
        mut body in sound_body(),
        field in select(FIELDS.split_whitespace().collect::<Vec<_>>()),
        value in any_json(),
    ) {
        let api = if body.get("messages").is_some() { Api::Chat } else { Api::Text };
        let mut job = jobs_of(body.to_string().as_bytes()).unwrap().remove(0);
        (body[field], job[field]) = (value.clone(), value);
        let completion = Completion::parse(api, body.to_string().as_bytes());
        prop_assert!(blames(completion.and_then(|completion| parse_jobs(completion.jobs)), field), "{body}");
        prop_assert!(blames(Request::parse(job.to_string().as_bytes()).map(drop), field), "{job}");
    }

    #[test]
    fn a_damaged_body_is_the_senders_fault(body in sound_body(), at: Index, byte: u8) {
        let mut bytes = body.to_string().into_bytes();
        let at = at.index(bytes.len());
        prop_assert_eq!(parse_all(&bytes[..at]).unwrap_err().code, "malformed");
        bytes[at] = byte;
        prop_assert!(parse_all(&bytes).err().is_none_or(|error| ["malformed", "invalid"].contains(&error.code)));
    }

    #[test]
    fn what_changes_nothing_gives_the_same_jobs(
        body in sound_body(),
        extras in subsequence(vec![
            ("n", json!(1)), ("best_of", json!(1.0)), ("frequency_penalty", json!(0)), ("presence_penalty", json!(-0.0)),
            ("logit_bias", json!({})), ("tools", json!([])), ("tool_choice", json!("auto")), ("keep_alive", json!("5m")),
            ("response_format", json!({"type": "text"})), ("cache_prompt", json!(true)), ("audio", Value::Null),
            ("stream", json!(true)), ("metadata", json!({"a": "b"})), ("top_p", Value::Null),
        ], 0..=14),
    ) {
        let mut padded = body.clone();
        extras.into_iter().for_each(|(field, value)| padded[field] = value);
        prop_assert_eq!(jobs_of(format!("\u{feff}{padded:#}\r\n").as_bytes()), jobs_of(body.to_string().as_bytes()));
        prop_assert_eq!(parse_all(padded.to_string().as_bytes()), Ok(()));
    }
}
