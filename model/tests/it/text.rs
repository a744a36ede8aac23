use std::fs;

use joulemux_kernels::random::random64;
use joulemux_kernels::{Logprob, Sampler};
use joulemux_model::{Detokenizer, Message, Model};
use serde_json::{Value, json};

use crate::checkpoint::Checkpoint;

#[test]
fn the_sampler_draws_its_committed_tokens() {
    // These come from a separate implementation of the definition, in Python integers.
    let logits: Vec<i32> = (0..300).map(|i| (random64(3, i) >> 44) as i32 - (1 << 19)).collect();
    for ((temperature_q16, top_k, top_p_q16), expected) in [
        ((49_152, 0, 65_536), [124, 15, 263, 163, 147, 108, 147, 123]),
        ((131_072, 40, 65_536), [124, 7, 263, 162, 133, 91, 137, 108]),
        ((65_536, 0, 58_982), [124, 9, 263, 163, 144, 95, 147, 123]),
        ((196_608, 50, 32_768), [147, 21, 262, 210, 150, 123, 150, 124]),
        ((256, 0, 65_536), [108; 8]),
        ((1 << 24, 0, 65_536), [116, 5, 270, 174, 135, 74, 140, 98]),
    ] {
        let sampler = Sampler { temperature_q16, top_k, top_p_q16, seed: 7 };
        assert_eq!(std::array::from_fn(|position| sampler.sample(&logits, position as u32)), expected);
    }
}

#[test]
fn draws_follow_the_softmax_of_the_logits() {
    let logits = [0, 1 << 16, i32::MIN + 1, 2 << 16];
    let sampler = Sampler::new(0.5, 0, 1.0, 1).unwrap();
    let mut counts = [0.0; 4];
    for position in 0..100_000 {
        counts[sampler.sample(&logits, position) as usize] += 1e-5;
    }
    let total = 1.0 + 2f64.exp() + 4f64.exp();
    for (count, weight) in counts.into_iter().zip([1.0, 2f64.exp(), 0.0, 4f64.exp()]) {
        assert!((count - weight / total).abs() < 0.004, "{counts:?}");
    }
}

#[test]
fn ties_go_to_the_lowest_id() {
    for sampler in [Sampler::new(0.0, 0, 1.0, 1), Sampler::new(1.0, 1, 1.0, 1), Sampler::new(1.0, 0, 1e-9, 1)] {
        assert!((0..20).all(|position| sampler.clone().unwrap().sample(&[1, 5, 5, 5], position) == 1));
    }
}

#[test]
fn a_models_own_files_give_its_template_and_end_tokens() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let plain = checkpoint.load_from(&folder).unwrap();
    assert_eq!(plain.encode("w5 w6 w7").unwrap(), [5, 6, 7], "the tokenizer's own truncation is ignored");
    assert_eq!(chat(&plain, "w5"), None);
    assert_eq!([0, 2, 7].map(|id| plain.is_end_token(id)), [false, true, false]);

    let template = "{{ bos_token }} {% for m in messages %}{{ m.content.lower() }}{% endfor %}{% if add_generation_prompt %} w9{% endif %}";
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
    fs::write(folder.join("tokenizer_config.json"), r#"{"bos_token": {"content": "w1"}}"#).unwrap();
    fs::write(folder.join("generation_config.json"), r#"{"eos_token_id": [0, 7]}"#).unwrap();
    let chatty = checkpoint.load_from(&folder).unwrap();
    assert_eq!(chat(&chatty, "W5").unwrap(), [1, 5, 9]);
    assert_eq!([0, 2, 7].map(|id| chatty.is_end_token(id)), [true, false, true]);
}

#[test]
fn a_template_renders_as_in_transformers() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    // White space joins or splits words here, so the ids show how the tags were trimmed.
    let template = "{% for m in messages %}{% if m.role == 'assistant' %} w\r\n  {%- generation %}\r\n\
        {{ m.content.strip().split('-')[-1] }}{% endgeneration %}{% elif m.content.startswith('!') %}\
        {{ raise_exception('no shouting') }}{% else %} {{ m.content }}{% endif %}{% endfor %}\
        {% if enable_thinking is defined and not enable_thinking and tools is none %} {{ eos_token }}{% endif %}";
    let named = json!([{"name": "tool_use", "template": "w0"}, {"name": "default", "template": template}]);
    fs::write(folder.join("tokenizer_config.json"), json!({"eos_token": "w2", "chat_template": named}).to_string())
        .unwrap();
    let model = checkpoint.load_from(&folder).unwrap();
    let turns = [("system", "w3"), ("user", "w4"), ("assistant", " x-17 "), ("user", "w6")];
    let messages = turns.map(|(role, content)| Message { role, content: content.into() });
    let ids = |switches: Value| model.encode_chat(&messages, switches.as_object().unwrap()).unwrap().unwrap();
    assert_eq!(ids(json!({})), [3, 4, 17, 6]);
    assert_eq!(ids(json!({"enable_thinking": false, "messages": [], "eos_token": "w9"})), [3, 4, 17, 6, 2]);
    let shout = [Message { role: "user", content: "!".into() }];
    assert!(model.encode_chat(&shout, &Default::default()).unwrap_err().to_string().contains("no shouting"));
}

fn chat(model: &Model, content: &str) -> Option<Vec<u32>> {
    model.encode_chat(&[Message { role: "user", content: content.into() }], &Default::default()).unwrap()
}

/// A model whose tokens have these names, after the special token 0.
fn model_with(names: &[&str], decoder: Value) -> Model {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let vocabulary: Value = ["<s>"].iter().chain(names).zip(0..).map(|(&name, id)| (name, json!(id))).collect();
    let special = json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "<s>"});
    let tokenizer = json!({"added_tokens": [special], "decoder": decoder, "model": model});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    checkpoint.load_from(&folder).unwrap()
}

#[test]
fn tokens_spell_their_bytes_in_both_kinds_of_tokenizer() {
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
    let byte_level = model_with(&["Ġhi", "ð", "Ł", "ĺ", "Ģ", "Ċ", "ï¿½"], byte_level);
    let sentencepiece = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    let sentencepiece =
        model_with(&["▁hi", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "<0x0A>", "\u{FFFD}"], sentencepiece);
    for model in [byte_level, sentencepiece] {
        assert_eq!(model.decode(&[0, 1, 2, 3, 4, 5, 6, 7, 1, 39]), " hi😀\n\u{FFFD} hi");
        assert_eq!((model.spelling(3), model.token_name(0)), (vec![0x9F], Some("<s>".into())));
    }
}

/// What is released after each token, and whether a stop string was met.
fn stream(stops: &[&str], tokens: &[&[u8]]) -> (Vec<String>, bool) {
    let mut detokenizer = Detokenizer::new(stops.iter().map(|&stop| stop.into()).collect());
    let push = |(count, bytes): (usize, &&[u8])| detokenizer.push(bytes, count == tokens.len()).to_owned();
    let released: Vec<String> = (1..).zip(tokens).map(push).collect();
    let has_stopped = detokenizer.has_stopped();
    assert_eq!(released.concat(), detokenizer.finish());
    (released, has_stopped)
}

#[test]
fn a_character_is_released_only_when_it_is_whole() {
    let tokens: Vec<&[u8]> = "a😀".as_bytes().chunks(1).collect();
    assert_eq!(stream(&[], &tokens).0, ["a", "", "", "", "😀"]);
    for count in 2..5 {
        assert_eq!(stream(&[], &tokens[..count]).0.concat(), "a\u{FFFD}");
    }
}

#[test]
fn a_stop_string_never_leaks_and_what_only_starts_one_is_released() {
    let (released, has_stopped) = stream(&["END😀"], &[b"in, E", b"ND", b" or EN", b"D\xF0\x9F", b"\x98\x80 and"]);
    assert_eq!((released, has_stopped), (["in, ", "", "END or ", "", ""].map(String::from).into(), true));
    assert_eq!(stream(&["END"], &[b"the E", b"N"]), (["the ", "EN"].map(String::from).into(), false));
}

#[test]
fn any_bytes_stream_as_their_whole_text_up_to_its_first_stop() {
    let alphabet = b"ab\xC3\xA9\xF0\x9F\x98\x80\xFF";
    let stops = ["aab", "éb", "b\u{FFFD}é"];
    let mut stopped = 0;
    for seed in 0..3000 {
        let bytes: Vec<u8> = (0..40).map(|i| alphabet[random64(seed, i) as usize % alphabet.len()]).collect();
        let (released, has_stopped) = stream(&stops, &bytes.chunks(1 + seed as usize % 4).collect::<Vec<_>>());
        let whole = String::from_utf8_lossy(&bytes);
        let end = stops.iter().filter_map(|stop| whole.find(stop)).min();
        assert_eq!((&*released.concat(), has_stopped), (&whole[..end.unwrap_or(whole.len())], end.is_some()));
        stopped += u32::from(has_stopped);
    }
    assert!((100..1000).contains(&stopped), "{stopped}");
}

#[test]
fn logprobs_are_those_of_float64_to_their_last_bit() {
    let random = |count: u64, shift: u32| (0..count).map(|i| random64(count, i) as i32 >> shift).collect::<Vec<_>>();
    let long_tail = [vec![0], vec![-22 << 16; 150_000]].concat();
    for logits in [random(49_152, 11), random(300, 0), long_tail, vec![7; 1000], vec![i32::MAX, -i32::MAX], vec![-5]] {
        let best = f64::from(*logits.iter().max().unwrap());
        let total: f64 = logits.iter().map(|&logit| ((f64::from(logit) - best) / 65536.0).exp()).sum();
        let last = logits.len() as u32 - 1;
        let Logprob { logprob_q16, top } = Logprob::new(&logits, last, 5);
        let mut ranked: Vec<u32> = (0..=last).collect();
        ranked.sort_by_key(|&id| -logits[id as usize]);
        assert!(top.iter().map(|(id, _)| id).eq(ranked.iter().take(5)));
        for (id, q16) in top.into_iter().chain([(last, logprob_q16)]) {
            let exact = f64::from(logits[id as usize]) - best - total.ln() * 65536.0;
            assert!(q16 <= 0 && (q16 as f64 - exact).abs() <= 1.0, "{q16} against {exact}");
        }
    }
}
