use std::fs;

use joulemux_kernels::random::random64;
use joulemux_model::{Message, Model, Sampler};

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
    let (logits, sampler) = ([0, 1 << 16, i32::MIN + 1, 2 << 16], Sampler::new(0.5, 0, 1.0, 1).unwrap());
    let mut counts = [0.0; 4];
    (0..100_000).for_each(|position| counts[sampler.sample(&logits, position) as usize] += 1e-5);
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

fn chat(model: &Model, content: &str) -> Option<Vec<u32>> {
    model.encode_chat(&[Message { role: "user", content: content.into() }], &Default::default()).unwrap()
}
