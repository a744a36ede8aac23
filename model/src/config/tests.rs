use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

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
    ] {
        assert_eq!(parse(&config).unwrap().shape.head_dim, head_dim, "{config}");
    }
}

#[test]
fn a_sliding_window_that_is_in_use_limits_the_context() {
    for (model_type, settings, context) in [
        ("mistral", json!({"sliding_window": 512}), 512),
        ("mistral", json!({}), 4096),
        ("mistral", json!({"sliding_window": null}), 131_072),
        ("mistral", json!({"sliding_window": null, "max_position_embeddings": 1_024_000}), 524_288),
        ("qwen2", json!({"sliding_window": 512}), 131_072),
        ("qwen2", json!({"sliding_window": 512, "use_sliding_window": false}), 131_072),
        ("qwen3", json!({"sliding_window": 512, "use_sliding_window": true}), 512),
        ("llama", json!({}), 131_072),
    ] {
        let config = config(model_type, [128, 128, 2, 2, 10], settings);
        assert_eq!(parse(&config).unwrap().shape.context, context, "{config}");
    }
}

fn settings() -> impl Strategy<Value = (String, Value)> {
    let model = llama_3([128, 128, 2, 2, 10]);
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let mut names = [keys(&model), keys(&model["rope_scaling"])].concat();
    names.extend(["head_dim", "sliding_window", "use_sliding_window", "architectures", "eos_token_id"].map(Into::into));
    let value = prop_oneof![
        select(vec![json!(null), json!(true), json!("qwen3"), json!("mistral"), json!([]), json!([0]), json!({})]),
        (0..64).prop_map(|bits| json!(1u64 << bits)),
        (-2..300).prop_map(|count| json!(count)),
        (-40.0..40.0).prop_map(|exponent: f64| json!(exponent.exp2())),
    ];
    (select(names), value)
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(1024))]

    #[test]
    fn any_settings_give_a_usable_config_or_an_error(changes in prop::collection::vec(settings(), 1..3)) {
        let mut config = llama_3([128, 128, 2, 2, 10]);
        for (name, value) in changes {
            match config["rope_scaling"].get_mut(&name) {
                Some(setting) => *setting = value,
                None => config[&name] = value,
            }
        }
        if let Ok(ModelConfig { shape, rope_steps, .. }) = parse(&config) {
            prop_assert!(shape.check().is_ok() && rope_steps.len() == shape.head_dim / 2);
            // No pair turns more than a radian, which is 2^32 / 2 pi.
            prop_assert!(rope_steps.iter().all(|&step| step <= 683_565_276));
        }
    }
}
