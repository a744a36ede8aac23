//! The decode step of arithmetic 1 must keep its bits, so that its receipts replay.

use std::sync::Arc;

use bytemuck::cast_slice;
use joulemux_fabrics::Sequences;
use joulemux_kernels::Arithmetic;
use joulemux_kernels::conformance::{self, DecodeCase, DecodeStep, Expected, Input};
use joulemux_kernels::decode::Slot;

use crate::support::reference;

/// The SHA-256 of what the first release gave for these cases of the corpus.
const RELEASED: [(&str, &str); 15] = [
    ("decode prefill, steps and a moved cache", "75b041e3edff9cf8ae57b6aeae803321e670a9163a106c4d5ef67ffae41729ae"),
    ("decode batch", "611f227e5274b798979c611d184f71e1a74ff71902aeeb85e47476d94ab35731"),
    ("decode long context", "38e69aa03fc7abe1b962418dad2c73d5a44f9e084748095c3cc174fe669e7857"),
    ("decode wide heads", "de8b34a60502610ba620e76475369a45716b40978507dc7d9d68f249d2be5690"),
    ("decode packed by its L1 norm", "761e1de1cebf7c37fe6be812866cc241e9de83a74e4d21ed309387f8788ea387"),
    ("decode heads of 80", "94adfce71edc57cb3e5959e48cc048bb1629d437e3e39b42fc60d31cd5907928"),
    ("decode scales spread over 8 bits", "7280d67cb4c2a9ac8ebf89e1a3273c24b0b74c67787891c0cf383401f8894e2a"),
    ("decode scales spread over 14 bits", "cf953fff5f13ac43754203ca7ce5de7c0df2485ad527f991275272e37aa01ec9"),
    ("decode scales spread over 20 bits", "a61412d4839cc0e60064cce0a1d8ff6a60d96edc22b9b6f9012d456ad0e0b182"),
    ("decode scales spread over 30 bits", "b91420b5f5d7dfb95b0a65d183c3a103c4db9a1ed0ad34e43049c96c718b1575"),
    ("decode scales spread over 60 bits", "3dfa1eddaf70641d589a19bc53cf76f27e2b15258957fccd0b8b658c7dfe180a"),
    ("decode biases in a group of 7", "ea1280c299c383d89e434537de7b5fd44e2d253eef1602f78fcdd71ca45e8a8f"),
    ("decode biases that saturate", "c557b31adbe28f54407945f47c456f7459aa4e57fd10a82c2bba88dddb2a42e4"),
    ("decode head norms", "b31ddfa6efe0422c28fc70582d9d136bf542603130657f170590892a8e125780"),
    ("decode head norms spread over 14 bits", "01f37b15107728625cdbe57786f58eb0b6e8b412bf8afba2af7a46b685902bec"),
];

fn output(case: &DecodeCase) -> Vec<u8> {
    let plan = case.plan().unwrap().with_arithmetic(Arithmetic::V1).unwrap();
    let mut sequences = Sequences::load(&*reference(), &Arc::new(plan)).unwrap();
    let mut output = Vec::new();
    for step in &case.steps {
        match step {
            DecodeStep::Run(runs) => output.extend(cast_slice::<_, u8>(&sequences.step(&case.rows(runs)).unwrap())),
            &DecodeStep::Copy(from, to, [first, end]) => {
                let rows = sequences.read_kv(Slot(from), first..end).unwrap();
                sequences.write_kv(Slot(to), &rows).unwrap();
                output.extend(cast_slice::<_, u8>(&[rows.keys, rows.values].concat()));
                output.extend([rows.key_exponents, rows.value_exponents].concat());
            }
        }
    }
    output
}

fn decode_case(name: &str) -> DecodeCase {
    match conformance::cases().into_iter().find(|case| case.name == name).unwrap().input {
        Input::Decode(case) => case,
        _ => panic!("{name} is no decode"),
    }
}

#[test]
fn the_reference_gives_the_first_releases_bits() {
    for (name, sha256) in RELEASED {
        assert_eq!(Expected::Sha256(sha256.into()).difference(&output(&decode_case(name))), None, "{name}");
    }
}

#[test]
fn a_model_that_it_could_not_run_is_refused() {
    for name in ["decode every weight format", "decode windows, GELU and norms after blocks"] {
        assert!(decode_case(name).plan().unwrap().with_arithmetic(Arithmetic::V1).is_err(), "{name}");
    }
}
