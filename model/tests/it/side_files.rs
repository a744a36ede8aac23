//! The files beside `config.json` and `tokenizer.json`: what they change, and that they are signed.

use std::fs;

use joulemux_model::{Error, Message, Model, SamplingDefaults};
use serde_json::{Map, Value, json};

use crate::checkpoint::{Checkpoint, TOKENS, logits};

fn load_with(files: &[(&str, Value)]) -> Result<Model, Error> {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    for (name, content) in files {
        fs::write(folder.join(name), content.to_string()).unwrap();
    }
    checkpoint.load_from(&folder)
}

#[test]
fn every_side_file_is_in_the_digests() {
    let plain = load_with(&[]).unwrap();
    for (file, part, [one, other]) in [
        ("tokenizer_config.json", "tokenizer_config", [json!({"eos_token": "w8"}), json!({"eos_token": "w9"})]),
        ("special_tokens_map.json", "special_tokens_map", [json!({"bos_token": "w8"}), json!({"bos_token": "w9"})]),
        ("added_tokens.json", "added_tokens", [json!({"w8": 8}), json!({"w9": 9})]),
        ("generation_config.json", "generation_config", [json!({"top_k": 8}), json!({"top_k": 9})]),
    ] {
        let [one, other] = [one, other].map(|content| load_with(&[(file, content)]).unwrap());
        let mut signed = one.digests().to_signed();
        signed.insert("commit".into(), Some("a copy of the files is the same model".into()));
        assert_eq!(
            [&one, &other, &plain].map(|model| model.digests().difference(&signed)),
            [None, Some(part), Some(part)]
        );
    }
}

#[test]
fn special_tokens_count_in_whichever_file_names_them() {
    let template = json!({"chat_template": "{{ bos_token }} {{ messages[0].content }} {{ eos_token }}"});
    let map = json!({"bos_token": "w8", "eos_token": {"content": "w9"}});
    let model = load_with(&[("tokenizer_config.json", template), ("special_tokens_map.json", map)]).unwrap();
    let messages = [Message { role: "user", content: "w5".into() }];
    assert_eq!(model.encode_chat(&messages, &Map::new()).unwrap().unwrap(), [8, 5, 9]);
    assert_eq!([2, 8, 9].map(|id| model.is_end_token(id)), [true, false, true]);

    let listed = json!({"added_tokens_decoder": {"40": {"content": "<new>", "special": true}}});
    assert_eq!(load_with(&[("tokenizer_config.json", listed)]).unwrap().encode("w5<new>w6").unwrap(), [5, 40, 6]);
}

#[test]
fn tokenizer_settings_that_are_not_honoured_are_refused() {
    for (settings, cause) in [
        (json!({"tokenizer_class": "BertTokenizer"}), "tokenizer_class is \"BertTokenizer\""),
        (json!({"clean_up_tokenization_spaces": true}), "sets clean_up_tokenization_spaces"),
        (json!({"split_special_tokens": true}), "sets split_special_tokens"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.0.json"]}), "sets fast_tokenizer_files"),
        (json!({"eos_token": 2}), "tokenizer_config.json: eos_token is 2"),
        (json!({"added_tokens_decoder": {"1": "w1"}}), "tokenizer_config.json: invalid type"),
    ] {
        let error = load_with(&[("tokenizer_config.json", settings)]).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn generation_config_gives_the_sampling_defaults() {
    let defaults =
        |settings| load_with(&[("generation_config.json", settings)]).map(|model| model.sampling_defaults().clone());
    let qwen = json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1, "min_p": 0});
    let unapplied = vec!["repetition_penalty".into()];
    assert_eq!(
        defaults(qwen).unwrap(),
        SamplingDefaults { temperature: Some(0.7), top_k: Some(20), top_p: Some(0.8), unapplied }
    );
    assert_eq!(defaults(json!({"top_k": null, "suppress_tokens": []})).unwrap(), SamplingDefaults::default());
    assert_eq!(defaults(json!({"top_k": -1})).unwrap().top_k, Some(0));
    for greedy in [json!({"do_sample": false, "temperature": 0.6}), json!({"temperature": 1e-6})] {
        assert_eq!(defaults(greedy).unwrap().temperature, Some(0.0));
    }
    let error = defaults(json!({"temperature": -1})).unwrap_err().to_string();
    assert!(error.contains("generation_config.json: temperature is -1"), "{error}");
}

#[test]
fn a_receipt_of_the_first_release_gets_the_model_that_it_ran() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["tie_word_embeddings"] = true.into();
    let folder = checkpoint.write();
    let template = "{{ 'w3' if strftime_now is defined else 'w4' }} {{ messages[0].content }}";
    fs::write(folder.join("tokenizer_config.json"), json!({"eos_token": "w9", "chat_template": template}).to_string())
        .unwrap();
    let current = checkpoint.load_from(&folder).unwrap().digests().to_signed();
    let parts = ["weights", "config", "generation_config", "tokenizer", "chat_template"];
    let first = parts.map(|part| (part.to_owned(), current[part].clone())).into();
    let [current, first] = [current, first].map(|signed| {
        let model = Model::load_as_signed(folder.to_str().unwrap(), &checkpoint.folders(), &signed, &|_| ()).unwrap();
        assert_eq!(model.digests().difference(&signed), None);
        model
    });
    let describe = |model: &Model| {
        let chat = model.encode_chat(&[Message { role: "user", content: "w9".into() }], &Map::new());
        (model.is_end_token(9), model.decode(&[9]), chat.unwrap().unwrap())
    };
    assert_eq!(describe(&first), (false, " w9".into(), vec![4, 9]));
    assert_eq!(describe(&current), (true, String::new(), vec![3, 0, 0]));

    checkpoint.tensors.remove("lm_head.weight");
    assert_eq!(logits(&first, &TOKENS), logits(&checkpoint.load().unwrap(), &TOKENS), "it dropped the saved head");
}

#[test]
fn without_a_generation_config_the_sampling_defaults_are_those_of_the_config() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.config["temperature"] = 0.5.into();
    checkpoint.config["top_k"] = 3.into();
    let expected = SamplingDefaults { temperature: Some(0.5), top_k: Some(3), ..SamplingDefaults::default() };
    assert_eq!(*checkpoint.load().unwrap().sampling_defaults(), expected);

    let folder = checkpoint.write();
    fs::write(folder.join("generation_config.json"), "{}").unwrap();
    assert_eq!(*checkpoint.load_from(&folder).unwrap().sampling_defaults(), SamplingDefaults::default());
}
