use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;

fn parse(config: &Value) -> Result<ModelConfig, Error> {
    ModelConfig::parse(
        &SmallFile { path: "config.json".into(), bytes: config.to_string().into() },
        LoaderVersion::Current,
    )
}

fn config(model_type: &str, [hidden, intermediate, heads, kv_heads, vocabulary]: [u32; 5], more: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "num_hidden_layers": 28, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

fn llama_3(sizes: [u32; 5]) -> Value {
    let scaling = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    config("llama", sizes, json!({"rope_theta": 500_000.0, "rope_scaling": scaling, "rms_norm_eps": 1e-5}))
}

#[test]
fn the_sizes_of_real_models_are_accepted() {
    for (config, head_dim) in [
        (llama_3([2048, 8192, 32, 8, 128_256]), 64),
        (llama_3([3072, 8192, 24, 8, 128_256]), 128),
        (llama_3([8192, 28_672, 64, 8, 128_256]), 128),
        (config("mistral", [4096, 14_336, 32, 8, 32_768], json!({})), 128),
        (config("mistral", [5120, 14_336, 32, 8, 131_072], json!({"head_dim": 128})), 128),
        (config("qwen2", [896, 4864, 14, 2, 151_936], json!({})), 64),
        (config("qwen2", [1536, 8960, 12, 2, 151_936], json!({})), 128),
        (config("qwen2", [3584, 18_944, 28, 4, 152_064], json!({})), 128),
        (config("qwen2", [8192, 29_568, 64, 8, 152_064], json!({})), 128),
        (config("qwen3", [1024, 3072, 16, 8, 151_936], json!({})), 128),
        (config("qwen3", [2560, 9728, 32, 8, 151_936], json!({"head_dim": 128})), 128),
        (config("smollm3", [2048, 11_008, 16, 4, 128_256], json!({})), 128),
        (config("phi3", [5120, 17_920, 40, 10, 100_352], json!({})), 128),
        (config("phi3", [3072, 8192, 24, 8, 200_064], json!({"partial_rotary_factor": 0.75})), 128),
        (config("gemma3_text", [640, 2048, 4, 1, 262_144], json!({})), 256),
        (config("gemma3_text", [1152, 6912, 4, 1, 262_144], json!({})), 256),
        (config("gemma3_text", [5376, 21_504, 32, 16, 262_208], json!({"head_dim": 128})), 128),
    ] {
        assert_eq!(parse(&config).unwrap().shape.head_dim, head_dim, "{config}");
    }
}

#[test]
fn a_multimodal_gemma_takes_what_its_text_config_leaves_out_from_transformers() {
    let text = json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34,
        "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    });
    let config = parse(&json!({"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]})).unwrap();
    let Shape { heads, kv_heads, head_dim, vocabulary, context, .. } = config.shape;
    assert_eq!([heads, kv_heads, head_dim, vocabulary, context], [8, 4, 256, 262_208, 131_072]);
    assert_eq!((config.tied_head, config.score_divisor, config.end_tokens), (true, 256, vec![1, 106]));
    let full_layers = (0..34).filter(|&layer| config.layers[layer].window != 1024);
    assert_eq!(Vec::from_iter(full_layers), [5, 11, 17, 23, 29]);
    // Only those are slowed.
    assert_eq!(config.layers[4].rope.steps[0] / 8, config.layers[5].rope.steps[0]);
}

#[test]
fn each_family_has_its_rule_for_which_layers_slide() {
    const ALL: usize = 131_072;
    let kinds = json!(["sliding_attention", "full_attention", "full_attention", "full_attention"]);
    for (model_type, settings, context, windows) in [
        ("mistral", json!({"sliding_window": 512}), ALL, [512; 4]),
        ("mistral", json!({}), ALL, [4096; 4]),
        ("mistral", json!({"sliding_window": null}), ALL, [ALL; 4]),
        ("mistral", json!({"sliding_window": null, "max_position_embeddings": 1_024_000}), 524_288, [524_288; 4]),
        ("mistral", json!({"sliding_window": 512, "layer_types": kinds}), 512, [512; 4]),
        ("qwen2", json!({"sliding_window": 512, "max_window_layers": 0}), ALL, [ALL; 4]),
        ("qwen2", json!({"sliding_window": 512, "use_sliding_window": true}), ALL, [ALL; 4]),
        ("qwen2", json!({"use_sliding_window": true, "max_window_layers": 3}), ALL, [ALL, ALL, ALL, 4096]),
        ("qwen3", json!({"use_sliding_window": true, "layer_types": kinds}), ALL, [4096, ALL, ALL, ALL]),
        ("llama", json!({}), ALL, [ALL; 4]),
        ("llama", json!({"sliding_window": 512}), 512, [512; 4]),
        ("smollm3", json!({"sliding_window": 512}), ALL, [ALL; 4]),
        ("smollm3", json!({"sliding_window": 512, "use_sliding_window": true}), ALL, [ALL, ALL, ALL, 512]),
        ("phi3", json!({"sliding_window": 2047}), ALL, [2047; 4]),
        ("gemma3_text", json!({"sliding_window_pattern": 2}), ALL, [4096, ALL, 4096, ALL]),
        ("gemma3_text", json!({"sliding_window": 512, "layer_types": kinds}), ALL, [512, ALL, ALL, ALL]),
    ] {
        let mut config = config(model_type, [128, 128, 2, 2, 10], settings);
        config["num_hidden_layers"] = 4.into();
        let ModelConfig { shape, layers, .. } = parse(&config).unwrap();
        assert_eq!(shape.context, context, "{config}");
        assert_eq!(Vec::from_iter(layers.iter().map(|layer| layer.window)), windows, "{config}");
    }
}

#[test]
fn the_first_release_took_a_window_for_the_context() {
    let bytes = config("mistral", [128, 128, 2, 2, 10], json!({})).to_string().into();
    let config = ModelConfig::parse(&SmallFile { path: "config.json".into(), bytes }, LoaderVersion::FirstRelease);
    assert_eq!(config.unwrap().shape.context, 4096);
}

#[test]
fn yarn_and_long_rope_have_the_amplitudes_of_their_papers() {
    let yarn = |factor: f64| 1.0 + 0.1 * factor.ln();
    let factors = json!(vec![1; 32]);
    let long_rope = json!({"type": "su", "short_factor": factors, "long_factor": factors});
    for (model_type, scaling, expected) in [
        ("qwen2", json!({"type": "yarn", "factor": 4.0}), yarn(4.0)),
        ("qwen2", json!({"type": "yarn", "factor": null, "original_max_position_embeddings": 16_384}), yarn(8.0)),
        ("qwen2", json!({"type": "yarn", "factor": 4, "attention_factor": 0.75}), 0.75),
        ("qwen2", json!({"type": "yarn", "factor": 4, "mscale": 2, "mscale_all_dim": 1}), yarn(16.0) / yarn(4.0)),
        ("phi3", long_rope, (1.0f64 + 5.0 / 12.0).sqrt()),
    ] {
        let config = config(model_type, [128, 128, 2, 2, 10], json!({"rope_scaling": scaling}));
        let amplitude = parse(&config).unwrap().layers[0].rope.amplitude_q60 as f64 / 2f64.powi(60);
        assert!((amplitude - expected).abs() < 1e-9, "{config}: {amplitude}");
    }
}

/// It has the settings of every type of scaling.
fn scaled_model(model_type: &str, rope_type: &str) -> Value {
    let scaling = json!({
        "rope_type": rope_type, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "beta_fast": 32,
        "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "attention_factor": null, "truncate": true,
        "short_factor": vec![1; 32], "long_factor": vec![2; 32], "original_max_position_embeddings": 8192,
    });
    config(model_type, [128, 128, 2, 2, 10], json!({"rope_scaling": scaling, "head_dim": 64}))
}

fn settings() -> impl Strategy<Value = (String, Value)> {
    let model = scaled_model("llama", "llama3");
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let mut names = [keys(&model), keys(&model["rope_scaling"])].concat();
    names.extend(["sliding_window", "use_sliding_window", "architectures", "eos_token_id"].map(Into::into));
    names.extend(["partial_rotary_factor", "no_rope_layers", "no_rope_layer_interval", "layer_types"].map(Into::into));
    names.extend(["sliding_window_pattern", "query_pre_attn_scalar", "rope_parameters"].map(Into::into));
    let value = prop_oneof![
        select(vec![json!(null), json!(true), json!("qwen3"), json!("mistral"), json!([]), json!([0]), json!({})]),
        (0..64).prop_map(|bits| json!(1u64 << bits)),
        (-2..300).prop_map(|count| json!(count)),
        (-40.0..40.0).prop_map(|exponent: f64| json!(exponent.exp2())),
    ];
    (select(names), value)
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(2048))]

    #[test]
    fn any_settings_give_a_usable_config_or_an_error(
        model_type in select(&["llama", "qwen3", "smollm3", "phi3", "gemma3_text"]),
        rope_type in select(&["llama3", "linear", "yarn", "longrope"]),
        changes in prop::collection::vec(settings(), 1..3),
    ) {
        let mut config = scaled_model(model_type, rope_type);
        for (name, value) in changes {
            match config["rope_scaling"].get_mut(&name) {
                Some(setting) => *setting = value,
                None => config[&name] = value,
            }
        }
        if let Ok(ModelConfig { shape, layers, .. }) = parse(&config) {
            prop_assert!(shape.check().is_ok() && layers.len() == shape.layers);
            for LayerConfig { rope, window } in layers {
                prop_assert!((1..=shape.context).contains(&window));
                prop_assert!((1..=shape.head_dim / 2).contains(&rope.steps.len()));
                // No pair turns more than a radian, which is 2^32 / 2 pi.
                prop_assert!(rope.steps.iter().all(|&step| step <= 683_565_276));
            }
        }
    }
}
