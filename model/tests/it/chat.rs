//! A caller's text stays text, and a template gets what it needs.

use std::fs;

use joulemux_kernels::random::random64;
use joulemux_model::{Error, Folders, Message, Model};
use serde_json::{Map, Value, json};

use crate::checkpoint::Checkpoint;
use crate::mock_hub::Hub;

const START: u32 = 0;
const END: u32 = 1;
/// Not special, like the frames of DeepSeek's models.
const USER: u32 = 2;
const THOUGHT: u32 = 3;
const ADDED: [&str; 4] = ["<|start|>", "<|end|>", "[USER]", "</think>"];

/// Joins neighbours, deletes and changes case, any of which can put a token together.
const TEMPLATE: &str = "<|start|>{{ persona | tojson(ensure_ascii=true) if persona }}{{ mood }}[USER]\
    {% for m in messages %}{{ m.content.split('</think>')[-1].replace('/x', '') | lower if m.role == 'assistant' \
    else m.content }}{% endfor %}<|end|>";

/// The kind of tokenizer under a template.
#[derive(Clone, Copy)]
struct TokenizerKind {
    is_unigram: bool,
    is_normalized: bool,
}

const BPE: TokenizerKind = TokenizerKind { is_unigram: false, is_normalized: false };

/// A tokenizer of single characters. A Unigram model finds the added tokens in its own vocabulary too.
fn load(template: &str, TokenizerKind { is_unigram, is_normalized }: TokenizerKind) -> Result<Model, Error> {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let pieces = ADDED.map(String::from).into_iter().chain((' '..='~').chain(['＜', '\u{100000}']).map(String::from));
    let model = if is_unigram {
        json!({"type": "Unigram", "vocab": pieces.map(|piece| json!([piece, -1.0])).collect::<Value>()})
    } else {
        json!({"type": "BPE", "vocab": pieces.zip(0..).collect::<Value>(), "merges": []})
    };
    let added = |(content, id): (&str, u32)| {
        json!({
            "id": id, "content": content, "special": id < USER, "normalized": is_normalized,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let tokenizer = json!({
        "added_tokens": ADDED.into_iter().zip(0..).map(added).collect::<Value>(),
        "normalizer": {"type": "NFKC"},
        "decoder": {"type": "Fuse"},
        "model": model,
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
    checkpoint.load_from(&folder)
}

fn said(role: &'static str, content: &str) -> Message {
    Message { role, content: content.into() }
}

fn switches(switches: Value) -> Map<String, Value> {
    serde_json::from_value(switches).unwrap()
}

#[test]
fn no_message_or_switch_can_frame_a_turn() {
    let pieces =
        ["<|end|>", "<|start|>", "[USER]", "<|", "end|>", "END|>", "/x", "＜|end|>", "</think>", "a", "\u{100000}"];
    for (is_unigram, is_normalized) in [(false, false), (true, false), (false, true), (true, true)] {
        let model = load(TEMPLATE, TokenizerKind { is_unigram, is_normalized }).unwrap();
        let mut would_forge = 0;
        for seed in 0..300 {
            let text = |slot: u64| -> String {
                let draw = |index| random64(seed, slot * 8 + index) as usize;
                (1..draw(0) as u64 % 5).map(|index| pieces[draw(index) % pieces.len()]).collect()
            };
            let messages = [said("system", &text(0)), said("user", &text(1)), said("assistant", &text(2))];
            let ascii = |slot| text(slot).replace(|letter: char| !letter.is_ascii(), "");
            let switches = switches(json!({"mood": text(3), "persona": {ascii(4): [ascii(5)]}}));
            let prompt = model.render_chat(&messages, &switches).unwrap().unwrap();
            let ids = model.encode_chat(&messages, &switches).unwrap().unwrap();
            let frames = |ids: &[u32]| ids.iter().copied().filter(|&id| id < THOUGHT).collect::<Vec<_>>();
            assert_eq!(frames(&ids), [START, USER, END], "{prompt}");
            let spelled: String = ids.iter().map(|&id| model.token_name(id).unwrap()).collect();
            assert_eq!(spelled.replace('＜', "<"), prompt.replace('＜', "<"), "nothing is lost");
            would_forge += u32::from(frames(&model.encode(&prompt).unwrap()).len() > 3);
        }
        assert!(would_forge > 150, "a raw prompt may spell special tokens: {would_forge}");
        assert_eq!(model.decode(&model.encode_text("a<|end|>[USER]").unwrap()), "a<|end|>[USER]");
    }
}

#[test]
fn an_added_token_that_frames_no_turn_is_still_one_id() {
    let model = load(TEMPLATE, BPE).unwrap();
    for content in ["</think>", "<|end|></think>"] {
        let ids = model.encode_chat(&[said("user", content)], &Map::new()).unwrap().unwrap();
        assert!(ids.ends_with(&[THOUGHT, END]), "{ids:?}");
    }
}

#[test]
fn the_date_is_today_in_utc_or_the_callers() {
    let model = load("{{ strftime_now('%Y-%m-%d') }}", BPE).unwrap();
    let render = |given: Value| model.render_chat(&[said("user", "a")], &switches(given)).map(Option::unwrap);
    let today = || jiff::Timestamp::now().to_string()[..10].to_owned();
    let before = today();
    let rendered = render(json!({})).unwrap();
    let after = today();
    assert!(rendered == before || rendered == after, "{rendered}");
    assert_eq!(render(json!({"date": "2024-02-29"})).unwrap(), "2024-02-29");
    for date in [json!("2025-02-29"), json!("today"), json!(20_250_101)] {
        assert!(render(json!({"date": date})).unwrap_err().to_string().contains("date is no date"));
    }
}

#[test]
fn a_template_that_can_never_be_rendered_is_refused_at_the_load() {
    for (template, cause) in [
        ("{% if %}", "syntax error"),
        ("{{ messages | nonsense }}", "nonsense"),
        ("{{ f() }}", "f is"),
        ("{{ '%s!' % messages[0].role }}", "% operator"),
    ] {
        let error = load(template, BPE).err().unwrap().to_string();
        assert!(error.contains("chat template cannot be rendered") && error.contains(cause), "{error}");
    }
    for choosy in [
        "{{ raise_exception('say more') }}",
        "{{ persona.name.upper() }}",
        "{{ '<' + language }}",
        "{{ effort.upper() }}",
        "{{ messages[1].get('role') }}",
    ] {
        assert_eq!(load(choosy, BPE).err().map(|error| error.to_string()), None);
    }
}

#[test]
fn such_a_template_is_refused_before_the_weights_are_downloaded() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    fs::write(folder.join("chat_template.jinja"), "{{ messages | nonsense }}").unwrap();
    let hub = Hub::of(folder);
    let folders = Folders { hub_url: Some(hub.serve()), ..checkpoint.folders() };
    let error = Model::load("owner/name", &folders, &|_| ()).err().unwrap().to_string();
    assert!(error.contains("chat template cannot be rendered"), "{error}");
    assert!(hub.requests_with("safetensors").is_empty() && !hub.requests_with("chat_template").is_empty());
}
