//! Properties of the two request parsers: OpenAI's form, and the job that it becomes.

use joulemux_protocol::{ErrorCode, JobBody, JobError, JobRequest};
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use serde_json::{Value, json};

use super::fields::Fields;
use super::translate::{Endpoint, jobs_of, translate};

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

fn parse_jobs(jobs: Vec<JobBody>) -> Result<(), JobError> {
    for job in jobs {
        job.into_request(0)?;
    }
    Ok(())
}

fn jobs_as_json(body: &str) -> Value {
    json!(jobs_of(body.as_bytes()).unwrap())
}

/// The fault is the sender's, and the message names the field or one that it clashes with.
fn blames<T>(outcome: Result<T, JobError>, field: &str) -> bool {
    outcome.err().is_none_or(|error| {
        let related = [field, "prompt", "messages", "logprobs", " is missing"];
        [ErrorCode::Invalid, ErrorCode::TooLarge].contains(&error.code)
            && related.iter().any(|name| error.detail.contains(name))
    })
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(1500))]

    #[test]
    fn any_value_in_any_field_is_taken_or_refused_by_name(
        mut body in sound_body(),
        field in select(FIELDS.split_whitespace().collect::<Vec<_>>()),
        value in any_json(),
    ) {
        let endpoint = if body.get("messages").is_some() { Endpoint::Chat } else { Endpoint::Text };
        let mut job = jobs_as_json(&body.to_string())[0].take();
        body[field] = value.clone();
        job[field] = value;
        let translation = translate(endpoint, Fields::parse(body.to_string().as_bytes()).unwrap());
        prop_assert!(blames(translation.and_then(|translation| parse_jobs(translation.jobs)), field), "{body}");
        prop_assert!(blames(JobRequest::parse(job.to_string().as_bytes(), 0), field), "{job}");
    }

    #[test]
    fn a_damaged_body_is_the_senders_fault(body in sound_body(), at: Index, byte: u8) {
        let mut bytes = body.to_string().into_bytes();
        let at = at.index(bytes.len());
        prop_assert_eq!(parse_all(&bytes[..at]).unwrap_err().code, ErrorCode::Malformed);
        bytes[at] = byte;
        prop_assert!(parse_all(&bytes).err().is_none_or(|error| [ErrorCode::Malformed, ErrorCode::Invalid].contains(&error.code)));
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
        for (field, value) in extras {
            padded[field] = value;
        }
        prop_assert_eq!(jobs_as_json(&format!("\u{feff}{padded:#}\r\n")), jobs_as_json(&body.to_string()));
        prop_assert_eq!(parse_all(padded.to_string().as_bytes()), Ok(()));
    }
}
