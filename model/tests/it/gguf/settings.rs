//! What a file's metadata sets, what it is refused for, and how it is named and signed.

use joulemux_model::SamplingDefaults;
use sha2::{Digest, Sha256};

use super::file::Value::{Count, Flag, Integers, Number, Numbers, Text, Texts};
use super::file::{GgufFile, TEMPLATE, Tensor};
use super::{Scratch, assert_refused, load};
use crate::checkpoint::{TOKENS, logits};

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[test]
fn what_the_decode_step_or_the_tokenizer_lacks_is_refused_by_name() {
    for (key, value, cause) in [
        ("general.architecture", Text("gemma3n"), "general.architecture is \"gemma3n\""),
        ("general.architecture", Text("gemma3"), "like Ollama's own files of Gemma 3"),
        ("general.type", Text("adapter"), "is an adapter"),
        ("general.type", Text("mmproj"), "general.type is \"mmproj\""),
        ("llama.expert_count", Count(8), "mixture of experts"),
        ("llama.rope.scaling.type", Text("dynamic"), "llama.rope.scaling.type is \"dynamic\""),
        ("llama.rope.scaling.factor", Number(0.25), "llama.rope.scaling.factor of 0.25"),
        ("llama.rope.scale_linear", Number(-2.5), "llama.rope.scale_linear of -2.5"),
        ("llama.rope.scaling.attn_factor", Number(1.5), "llama.rope.scaling.attn_factor is 1.5"),
        ("llama.final_logit_softcapping", Number(30.0), "llama.final_logit_softcapping is 30"),
        ("llama.rope.dimension_count", Count(32), "llama.rope.dimension_count is 32, and only 64"),
        ("llama.rope.freq_base", Number(f32::NAN), "llama.rope.freq_base of NaN is out of range"),
        ("llama.attention.value_length", Count(32), "llama.attention.value_length is 32"),
        ("llama.attention.causal", Flag(false), "llama.attention.causal is false"),
        ("llama.attention.scale", Number(0.5), "llama.attention.scale is 0.5"),
        ("llama.attention.head_count", Count(0), "head count is 0"),
        ("llama.attention.head_count_kv", Integers(vec![2]), "head_count_kv is not one whole number"),
        ("llama.attention.layer_norm_rms_epsilon", Number(0.0), "epsilon of 0 is out of range"),
        ("llama.pooling_type", Count(3), "llama.pooling_type is 3"),
        ("llama.block_count", Count(2), "the tensor blk.1.attn_norm.weight is missing"),
        ("llama.block_count", Count(u32::MAX), "layer count is 4294967295"),
        ("llama.feed_forward_length", Count(512), "has shape [256, 256], but GGUF metadata implies [512, 256]"),
        ("tokenizer.ggml.model", Text("bert"), "tokenizer.ggml.model is \"bert\""),
        ("tokenizer.ggml.model", Text("llama"), "it has no tokenizer.ggml.scores"),
        ("tokenizer.ggml.pre", Text("viking"), "(tokenizer.ggml.pre) is \"viking\""),
        ("tokenizer.ggml.token_type", Integers(vec![1]), "262 tokens, but 1 token types"),
        ("tokenizer.ggml.tokens", Texts(vec!["a".into(); 262]), "its tokens 0 and 1 are both \"a\""),
        ("tokenizer.ggml.tokens", Numbers(vec![0.0; 262]), "is not a list of texts"),
        ("tokenizer.ggml.merges", Texts(vec!["<|im_start|> <|im_start|>".into()]), "makes no token"),
        ("tokenizer.chat_template", Text("{{ messages | unheard_of }}"), "chat template cannot be rendered"),
    ] {
        assert_refused(load(&GgufFile::seeded().with(key, value)), cause);
    }
}

#[test]
fn a_tensor_that_is_unused_or_missing_is_refused_by_name() {
    for name in ["blk.0.attn_q.bias", "blk.0.attn_q_norm.weight", "blk.1.ffn_norm.weight"] {
        let mut file = GgufFile::seeded();
        file.tensors.push(Tensor::floats(name, &[256]));
        assert_refused(load(&file), &format!("would give wrong answers: {name}"));
    }
    let mut file = GgufFile::seeded();
    file.tensor("token_embd.weight").name = "output.weight".into();
    assert_refused(load(&file), "the tensor token_embd.weight is missing");
}

#[test]
fn settings_that_are_turned_off_and_a_head_that_is_a_copy_change_nothing() {
    let mut file = GgufFile::seeded();
    let expected = load(&file).unwrap();
    let head = Tensor { name: "output.weight".into(), ..file.tensor("token_embd.weight").clone() };
    file.tensors.push(head);
    let file = file
        .with("general.type", Text("model"))
        .with("Other-Tool.note", Text("keys need not be in lower case"))
        .with("llama.expert_count", Count(0))
        .with("llama.rope.freq_base", Number(10_000.0))
        .with("llama.rope.scaling.type", Text("linear"))
        .with("llama.rope.scaling.factor", Number(1.0))
        .with("llama.attention.sliding_window", Count(0));
    let model = load(&file).unwrap();
    assert_eq!(model.plan().weight_bytes(), expected.plan().weight_bytes());
    assert_eq!((model.plan().shape(), logits(&model, &TOKENS)), (expected.plan().shape(), logits(&expected, &TOKENS)));
}

#[test]
fn a_window_that_the_architecture_has_no_rule_for_becomes_the_context() {
    let model = load(&GgufFile::seeded().with("llama.attention.sliding_window", Count(32))).unwrap();
    assert_eq!(model.plan().shape().context, 32);
}

#[test]
fn sampling_defaults_are_the_decimals_that_their_maker_wrote() {
    assert_eq!(*load(&GgufFile::seeded()).unwrap().sampling_defaults(), SamplingDefaults::default());
    let file = GgufFile::seeded()
        .with("general.sampling.temp", Number(0.6))
        .with("general.sampling.top_k", Count(20))
        .with("general.sampling.top_p", Number(0.95))
        .with("general.sampling.min_p", Number(0.0))
        .with("general.sampling.penalty_repeat", Number(1.1));
    let unapplied = vec!["penalty_repeat".into()];
    let expected = SamplingDefaults { temperature: Some(0.6), top_k: Some(20), top_p: Some(0.95), unapplied };
    assert_eq!(*load(&file).unwrap().sampling_defaults(), expected);
}

#[test]
fn an_ollama_blob_is_known_by_its_content_and_signed_by_its_digest() {
    let scratch = Scratch::new();
    let file = GgufFile::seeded();
    let mut bytes = file.bytes();
    let name = format!("blobs/sha256-{}", sha256(&bytes));
    scratch.write(&name, &bytes);
    let model = scratch.load(&name).unwrap();
    let signed = model.digests().to_signed().into_iter().filter_map(|(part, digest)| Some((part, digest?)));
    let expected = [("chat_template", TEMPLATE.as_bytes()), ("config", &file.header()), ("weights", &bytes)];
    assert_eq!(Vec::from_iter(signed), expected.map(|(part, bytes)| (part.into(), sha256(bytes))));
    assert_eq!(model.weight_format(), "Q4_K+Q6_K");

    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(&name, &bytes);
    assert_refused(scratch.load(&name), "damaged since it was downloaded");
}

#[test]
fn a_split_file_is_found_by_its_first_part_and_signed_as_sha256sum_lists_it() {
    let scratch = Scratch::new();
    let file = GgufFile::seeded();
    let parts = file.split("m");
    let [first, second, third] = [0, 1, 2].map(|index| &*parts[index].0);
    let mut listing = String::new();
    for (name, part) in &parts {
        scratch.write(name, &part.bytes());
        listing += &format!("{}  {name}\n", sha256(&part.bytes()));
    }
    let model = scratch.load(first).unwrap();
    assert_eq!(model.digests().weights, sha256(listing.as_bytes()));
    assert_eq!(logits(&model, &TOKENS), logits(&load(&file).unwrap(), &TOKENS));

    assert_refused(scratch.load(second), &format!("it is part 2 of 3; name the first, {first}"));
    assert_refused(scratch.load_bytes(&parts[0].1.bytes()), "its name must end in -00001-of-00003.gguf");
    let load_with_third = |tensors: &[Tensor]| {
        scratch.write(third, &GgufFile { tensors: tensors.into(), ..parts[2].1.clone() }.bytes());
        scratch.load(first)
    };
    assert_refused(load_with_third(&[]), "its 3 parts hold 5 tensors, not 11");
    assert_refused(load_with_third(&file.tensors[..6]), &format!("is also in {second}"));
    scratch.write(third, &parts[1].1.bytes());
    assert_refused(scratch.load(first), "it is part 2 of 3, not 3 of 3");
    std::fs::remove_file(scratch.path(third)).unwrap();
    assert_refused(scratch.load(first), &format!("its part 3 of 3, {third}, is missing"));
}

#[test]
fn a_folder_of_gguf_files_or_a_missing_one_says_what_to_type() {
    let scratch = Scratch::new();
    for name in ["mmproj-F16.gguf", "m-Q8_0-00002-of-00002.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q4_0.gguf"] {
        scratch.write(&format!("models/{name}"), b"");
    }
    let example = scratch.path("models/m-Q4_0.gguf");
    let advice = format!("(m-Q4_0.gguf, m-Q8_0-00001-of-00002.gguf); name one of them, as in {}", example.display());
    assert_refused(scratch.load("models"), &advice);
    assert_refused(scratch.load("models/other.gguf"), "there is no file");
}
