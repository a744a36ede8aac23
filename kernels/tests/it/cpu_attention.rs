//! The cpu kernels cut attention into tiles of queries and spans of positions, and no cut may change a bit.

use std::sync::Arc;

use joulemux_kernels::cpu::{self, Isa};
use joulemux_kernels::decode::{KvRows, Row, SeededLayers, Shape, Slot, seeded_plan_with};
use joulemux_kernels::fixed::{KEY_BITS, VALUE_BITS};
use joulemux_kernels::random::random64;
use joulemux_kernels::reference;

fn random_cache(shape: &Shape, positions: u32, max_key_exponent: u64) -> KvRows {
    let mut cache = KvRows::zeroed(shape, 0..positions);
    for (values, bits) in [(&mut cache.keys, KEY_BITS), (&mut cache.values, VALUE_BITS)] {
        for (index, value) in (0..).zip(values) {
            *value = (random64(bits as u64, index) % ((2 << bits) + 1)) as i16 - (1 << bits);
        }
    }
    for (exponents, max) in [(&mut cache.key_exponents, max_key_exponent), (&mut cache.value_exponents, 8)] {
        for (index, exponent) in (0..).zip(exponents) {
            *exponent = (random64(!max, index) % (max + 1)) as u8;
        }
    }
    cache
}

#[test]
fn tiles_that_straddle_spans_agree_with_the_reference() {
    // Small keys spread the weight over every position, and large ones saturate their scores.
    for (heads, kv_heads, head_dim, max_key_exponent, wide_keys, window) in [
        (9, 3, 64, 2, false, None),
        (7, 1, 64, 19, false, None),
        (4, 4, 80, 6, false, None),
        (2, 1, 256, 11, false, None),
        (7, 1, 64, 3, true, None),
        (2, 1, 256, 19, true, Some(300)),
        (9, 3, 64, 2, false, Some(1)),
        (4, 2, 16, 4, true, Some(257)),
    ] {
        let shape = Shape {
            layers: 1,
            hidden: 64,
            intermediate: 64,
            heads,
            kv_heads,
            head_dim,
            vocabulary: 17,
            context: 1024,
            wide_keys,
        };
        let layers = SeededLayers { window, ..SeededLayers::default() };
        let plan = Arc::new(seeded_plan_with(&layers, shape, 1, 0, true).unwrap());
        // Each slot, the positions that it holds, and the rows that it adds.
        let sequences = [(Slot(0), 763, 11), (Slot(1), 255, 2), (Slot(2), 512, 1)];
        let caches = sequences.map(|(slot, held, _)| (slot, random_cache(&shape, held, max_key_exponent)));
        let mut rows = Vec::new();
        for (slot, held, added) in sequences {
            rows.extend((held..held + added).map(|position| Row {
                slot,
                position,
                token: position % 17,
                wants_logits: true,
                long_rope: false,
            }));
        }

        let mut reference = reference::Decoder::new(Arc::clone(&plan)).unwrap();
        for (slot, cache) in caches.iter() {
            reference.write_kv(*slot, cache);
        }
        let expected = reference.step(&rows);
        for isa in Isa::available() {
            let mut decoder = cpu::Decoder::new(isa, Arc::clone(&plan)).unwrap();
            let mut logits = vec![0; expected.len()];
            for (slot, cache) in caches.iter() {
                decoder.write_kv(*slot, cache);
            }
            decoder.step(&rows, &mut logits);
            assert!(logits == expected, "{isa} differs with {heads} heads of {head_dim}");
        }
    }
}
