//! `joulemux models check`, on a model that the integers suit and on two that they do not.

use std::fs;

use serde_json::Value;

use crate::models::checkpoint::{Checkpoint, Family};
use crate::support::Machine;

/// The report, and what was said on stderr.
fn check(checkpoint: &Checkpoint, exit_code: i32) -> (Value, String) {
    let machine = Machine::without_drivers().with("JOULEMUX_CACHE", "cache");
    fs::rename(checkpoint.write(), machine.path("toy")).unwrap();
    let (report, error) = machine.expect(exit_code, "models check toy --json");
    (serde_json::from_str(&report).unwrap(), error)
}

/// Multiplies every `stride`th value of a tensor.
fn scale(checkpoint: &mut Checkpoint, name: &str, stride: usize, factor: f32) {
    for value in checkpoint.tensors.get_mut(name).unwrap().1.iter_mut().step_by(stride) {
        *value *= factor;
    }
}

#[test]
fn a_model_with_the_usual_outliers_passes() {
    let (report, _) = check(&Family::read("gemma3").checkpoint, 0);
    assert!(report["tokens"].as_u64() > Some(256), "{report}");
    assert!((1e-6..0.005).contains(&report["mean_kl"].as_f64().unwrap()), "{report}");
    assert!(report["same_top"].as_f64() > Some(0.9) && report["saturations"] == 0, "{report}");
}

#[test]
fn a_column_that_takes_all_the_bits_of_its_rows_fails() {
    let mut checkpoint = Checkpoint::new();
    check(&checkpoint, 0);
    // In floats, these two cancel exactly.
    scale(&mut checkpoint, "lm_head.weight", 128, 4096.0);
    scale(&mut checkpoint, "model.norm.weight", 128, 1.0 / 4096.0);
    let (report, error) = check(&checkpoint, 1);
    assert!(report["mean_kl"].as_f64() > Some(0.1) && report["saturations"] == 0, "{report}");
    assert!(error.contains("toy would be served badly: its mean KL"), "{error}");
}

#[test]
fn a_value_out_of_range_fails_and_is_named() {
    let mut checkpoint = Checkpoint::new();
    scale(&mut checkpoint, "model.layers.1.self_attn.v_proj.weight", 1, 16_384.0);
    scale(&mut checkpoint, "model.layers.1.self_attn.o_proj.weight", 1, 1.0 / 16_384.0);
    let (report, error) = check(&checkpoint, 1);
    assert!(report["saturations"].as_u64() > Some(0), "{report}");
    assert!(error.contains("a query, key or value reached 16,384"), "{error}");
}

#[test]
fn a_synthetic_model_has_nothing_to_be_compared_with() {
    let (report, error) = Machine::without_drivers().expect(1, "models check synthetic:tiny");
    assert!(report.is_empty() && error.contains("has no floats"), "{error}");
}
