//! Files from llama.cpp's quantiser, against its Python package's dequantisation and against float passes.

use std::f64::consts::{LN_2, LOG2_E};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use joulemux_kernels::decode::{Linear, WeightFormat};
use joulemux_kernels::random::random64;
use joulemux_model::Model;
use safetensors::SafeTensors;
use serde_json::{Map, json};

use super::tools::{need_gguf_package, need_llama_cpp, quantize, run, run_script};
use super::{Scratch, assert_refused};
use crate::checkpoint::{Checkpoint, FAMILIES, Family, TOKENS, logits};
use crate::families::{self, relative_error};
use crate::float_model::{self, HEAD_DIM};

/// The bound of [`float_model`]'s own test. Here, rounding the activations to bytes causes most of the error.
const MAX_RELATIVE_ERROR: f64 = 0.05;
/// The quantiser's arguments, and the formats that they lead to.
const RECIPES: [(&str, &str); 15] = [
    ("--pure Q4_0", "Q4_0"),
    ("--pure Q4_1", "Q4_1"),
    ("--pure Q4_K", "Q4_K"),
    ("--pure Q5_0", "Q5_0"),
    ("--pure Q5_1", "Q5_1"),
    ("--pure Q5_K", "Q5_K"),
    ("--pure Q6_K", "Q6_K"),
    ("--pure Q8_0", "Q8_0"),
    ("--pure IQ4_NL", "IQ4_NL"),
    ("--pure IQ4_XS", "IQ4_XS"),
    ("F16", "int8"),
    ("F32", "int8"),
    ("Q4_K_M", "Q4_K+Q6_K"),
    ("--tensor-type attn_k=f16 --tensor-type ffn_up=q4_1 Q4_K_M", "Q4_1+Q4_K+Q6_K+int8"),
    ("--tensor-type ffn_gate=iq4_xs --tensor-type ffn_up=q5_k Q8_0", "Q8_0+int8"),
];

/// Writes the checkpoint as `source.gguf`, in its own float type.
fn to_gguf(checkpoint: &Checkpoint, scratch: &Scratch) -> PathBuf {
    let folder = checkpoint.write();
    let names = ('!'..).take(39).map(String::from).chain(["AB".into()]);
    let vocabulary: Map<_, _> = names.zip(0..).map(|(name, id)| (name, id.into())).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["A B"]},
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let path = scratch.path("source.gguf");
    run_script("to_gguf.py", &[&folder, &path]);
    path
}

/// Wide enough for K-quants, with smaller weights to match. Groups differ in size, so that every bit of a block's
/// scales is used.
fn uneven_checkpoint() -> Checkpoint {
    let mut checkpoint = Checkpoint::llama(256, 512);
    for (seed, (_, values)) in (0..).zip(checkpoint.tensors.values_mut().filter(|(shape, _)| shape.len() == 2)) {
        for (index, group) in (0..).zip(values.chunks_mut(32)) {
            let gain = 1.0 / f32::from(2u8 << (random64(seed, index) % 4));
            group.iter_mut().for_each(|value| *value *= gain);
        }
    }
    checkpoint
}

fn read_dequantised(checkpoint: &mut Checkpoint, path: &Path) {
    let bytes = fs::read(path.with_extension("safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    for (name, (_, values)) in &mut checkpoint.tensors {
        *values = bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data());
    }
}

/// Every row of the plan's matrices in order, with the constant that it absorbs.
fn expected_rows(checkpoint: &Checkpoint) -> Vec<Vec<f64>> {
    let rows = |name: &str, factor: f64| -> Vec<Vec<f64>> {
        let (shape, values) = &checkpoint.tensors[&format!("{name}.weight")];
        values.chunks(shape[1]).map(|row| row.iter().map(|&value| f64::from(value) * factor).collect()).collect()
    };
    let mut all = rows("model.embed_tokens", 1.0);
    for layer in 0..2 {
        let rows = |part: &str, factor| rows(&format!("model.layers.{layer}.{part}_proj"), factor);
        all.extend(rows("self_attn.q", LOG2_E / (HEAD_DIM as f64).sqrt()));
        all.extend(["self_attn.k", "self_attn.v", "self_attn.o"].into_iter().flat_map(|part| rows(part, 1.0)));
        all.extend(rows("mlp.gate", LOG2_E).into_iter().zip(rows("mlp.up", LN_2)).flat_map(|(gate, up)| [gate, up]));
        all.extend(rows("mlp.down", 1.0));
    }
    all.extend(rows("lm_head", 1.0));
    all
}

/// The weights that a row stands for. A rotated row's scale allows for the factor of rotating it back.
fn actual_row(linear: &Linear, row: usize) -> Vec<f64> {
    let integers = linear.format.unpack_weights(&linear.read_rows(row..row + 1).unwrap(), linear.inputs);
    let mut integers: Vec<i64> = integers.into_iter().map(i64::from).collect();
    if linear.format.is_rotated() {
        joulemux_kernels::fixed::hadamard(&mut integers);
    }
    let scale = f64::from(linear.scales[row].multiplier) / 2f64.powi(linear.scales[row].shift);
    integers.into_iter().map(|integer| integer as f64 * scale).collect()
}

fn assert_same_weights(model: &Model, dequantised: &Checkpoint, recipe: &str) {
    let mut expected = expected_rows(dequantised).into_iter();
    for (index, linear) in model.plan().linears().iter().enumerate() {
        // Of a row's largest weight. Grouped rows only round their scales, which is far less than one code's step.
        let tolerance = if linear.format == WeightFormat::Int8 { 0.02 } else { 0.0006 };
        for row in 0..linear.outputs() {
            let expected = expected.next().unwrap();
            let largest = expected.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
            for (actual, expected) in actual_row(linear, row).into_iter().zip(expected) {
                let is_close = (actual - expected).abs() <= tolerance * largest;
                assert!(is_close, "{recipe}: row {row} of matrix {index} has {actual} for {expected}");
            }
        }
    }
    assert_eq!(expected.len(), 0);
}

#[test]
fn every_type_gives_the_weights_and_the_logits_of_its_dequantisation() {
    if !(need_llama_cpp() && need_gguf_package()) {
        return;
    }
    let scratch = Scratch::new();
    let mut checkpoint = uneven_checkpoint();
    let source = to_gguf(&checkpoint, &scratch);
    let paths: Vec<PathBuf> = (0..RECIPES.len()).map(|index| scratch.path(&format!("{index}.gguf"))).collect();
    for (path, (recipe, _)) in paths.iter().zip(RECIPES) {
        quantize(&source, path, recipe);
    }
    run_script("from_gguf.py", &paths);
    for (path, (recipe, types)) in paths.iter().zip(RECIPES) {
        let model = scratch.load(path.to_str().unwrap()).unwrap();
        assert_eq!(model.weight_format(), types);
        read_dequantised(&mut checkpoint, path);
        assert_same_weights(&model, &checkpoint, recipe);
        let error = float_model::relative_error(&model, &checkpoint);
        println!("{recipe}: {error:.4}");
        assert!(error < MAX_RELATIVE_ERROR, "{recipe}: {error}");
        if recipe.contains("Q4") {
            let error = float_model::relative_error(&model, &uneven_checkpoint());
            println!("{recipe}, against the weights before quantisation: {error:.4}");
            assert!(error > 2.0 * MAX_RELATIVE_ERROR, "the bound does not notice other weights: {error}");
        }
        if recipe.starts_with("--pure") {
            let size_ratio = model.plan().weight_bytes() as f64 / fs::metadata(path).unwrap().len() as f64;
            assert!(size_ratio < 1.12, "{recipe} grows {size_ratio} times");
        }
    }

    for file_type in ["Q2_K", "Q3_K", "IQ3_S", "TQ1_0"] {
        quantize(&source, &scratch.path("other.gguf"), &format!("--pure {file_type}"));
        assert_refused(scratch.load("other.gguf"), &format!("is {file_type}, and only these types are supported"));
    }
}

#[test]
fn a_file_that_llama_cpp_has_split_or_merged_again_gives_the_same_logits() {
    if !(need_llama_cpp() && need_gguf_package()) {
        return;
    }
    let scratch = Scratch::new();
    let whole = scratch.path("whole.gguf");
    quantize(&to_gguf(&uneven_checkpoint(), &scratch), &whole, "Q4_K_M");
    let split = |options: &[&str], source: &Path, target: &str| {
        run(Command::new("llama-gguf-split").args(options).arg(source).arg(scratch.path(target)));
    };
    split(&["--split-max-tensors", "8"], &whole, "a");
    split(&["--split-max-tensors", "11", "--no-tensor-first-split"], &whole, "b");
    split(&["--merge"], &scratch.path("a-00001-of-00003.gguf"), "merged.gguf");
    let expected = logits(&scratch.load("whole.gguf").unwrap(), &TOKENS[..3]);
    for name in ["a-00001-of-00003.gguf", "b-00001-of-00003.gguf", "merged.gguf"] {
        assert_eq!(logits(&scratch.load(name).unwrap(), &TOKENS[..3]), expected, "{name}");
    }
}

#[test]
fn each_family_in_floats_gives_the_logits_of_its_safetensors() {
    if !need_gguf_package() {
        return;
    }
    // A GGUF file of a multimodal model holds its text model alone.
    for name in FAMILIES.into_iter().filter(|&name| name != "gemma3_multimodal") {
        let scratch = Scratch::new();
        let Family { checkpoint, tokens, logits: logits_of_transformers, .. } = Family::read(name);
        let expected = checkpoint.load().unwrap();
        let model = scratch.load(to_gguf(&checkpoint, &scratch).to_str().unwrap()).unwrap();
        assert_eq!((model.weight_format(), model.plan().shape().wide_keys), ("int8", name == "qwen2"));
        assert_eq!(model.plan().shape(), expected.plan().shape(), "{name}");
        if name == "phi4_mini" {
            assert_eq!(model.plan().short_context(), expected.plan().short_context());
            let [steps, expected_steps] = [&model, &expected].map(|model| model.plan().attentions()[0].steps(true));
            assert!(steps.iter().zip(expected_steps).all(|(step, &expected)| step.abs_diff(expected) <= 1));
            // Its RoPE's amplitude has been rounded to float32, which may move a byte here and there.
            let error = relative_error(&logits(&model, &tokens), &logits_of_transformers);
            assert!(error < families::MAX_RELATIVE_ERROR, "{error}");
            continue;
        }
        if name != "llama3" {
            assert_eq!(logits(&model, &tokens), logits(&expected, &tokens), "{name}");
            continue;
        }
        // Its RoPE factors have been rounded to float32.
        let [steps, expected_steps] = [&model, &expected].map(|model| model.plan().attentions()[0].rope_steps.clone());
        for (step, expected) in steps.into_iter().zip(expected_steps) {
            assert!(step.abs_diff(expected) <= 1 + (expected >> 23), "{step} is not {expected}");
        }
    }
}

#[test]
fn fused_and_scaled_tensors_keep_their_codes_in_q8_0() {
    if !need_gguf_package() || !need_llama_cpp() {
        return;
    }
    for name in ["phi4_mini", "gemma3"] {
        let scratch = Scratch::new();
        let Family { checkpoint, tokens, logits: expected, .. } = Family::read(name);
        quantize(&to_gguf(&checkpoint, &scratch), &scratch.path("model.gguf"), "--pure Q8_0");
        let model = scratch.load("model.gguf").unwrap();
        assert!(model.plan().linears().iter().all(|linear| linear.format == WeightFormat::Q8), "{name}");
        let error = relative_error(&logits(&model, &tokens), &expected);
        assert!(error < MAX_RELATIVE_ERROR, "{name}: {error}");
    }
}
