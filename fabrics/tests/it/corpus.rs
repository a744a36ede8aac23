//! The committed corpus.

use joulemux_fabrics::{Fabric, conform};
use joulemux_kernels::conformance::{self, Expected};
use joulemux_kernels::cpu::Isa;

use crate::support::{cpu, on_every_fabric, reference};

fn passes_the_corpus(fabric: &dyn Fabric) {
    let outcomes = conform::run(fabric).unwrap();
    let failures: Vec<_> = outcomes.iter().filter(|outcome| outcome.refuses()).collect();
    assert!(failures.is_empty(), "{:?}: {failures:#?}", fabric.info());
    assert!(outcomes.len() >= conformance::cases().len());
}
on_every_fabric!(passes_the_corpus);

#[test]
fn the_reference_passes_the_corpus() {
    passes_the_corpus(&*reference());
}

#[test]
fn the_thread_count_changes_no_bit() {
    for isa in Isa::available() {
        for threads in [1, 2, 7] {
            passes_the_corpus(&*cpu(isa, threads)[0]);
        }
    }
}

/// Run with `--ignored` after adding a case. The outputs of released cases must not change.
#[test]
#[ignore = "rewrites the corpus"]
fn write_expected_outputs() {
    let reference = reference();
    let lines: Vec<String> = conformance::cases()
        .iter()
        .filter(|case| case.refusal.is_none())
        .map(|case| {
            let expected = Expected::of(&conform::output(&*reference, &case.input).unwrap());
            format!("{:?}: {}", case.name, serde_json::to_string(&expected).unwrap())
        })
        .collect();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/corpus/expected.json");
    std::fs::write(path, format!("{{\n{}\n}}\n", lines.join(",\n"))).unwrap();
}
