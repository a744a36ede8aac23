//! Layers that slide hold only their last positions, and a slot goes on only from the rows that it still has.

use std::ops::Range;
use std::sync::Arc;

use joulemux_fabrics::{Fabric, FabricKind, Sequences};
use joulemux_kernels::conformance::DecodeCase;
use joulemux_kernels::decode::{KvRows, SPARE_POSITIONS, SeededLayers, Shape, Slot};
use joulemux_kernels::random::random64;

use crate::support::{on_every_fabric, reference, variants};

const WINDOW: u32 = 64;
const KEPT: u32 = WINDOW + SPARE_POSITIONS;

/// The first of every two layers slides.
fn model(layers: usize) -> DecodeCase {
    let shape = Shape {
        layers,
        hidden: 64,
        intermediate: 64,
        heads: 2,
        kv_heads: 1,
        head_dim: 32,
        vocabulary: 17,
        context: 1 << 14,
        wide_keys: false,
    };
    let layers = SeededLayers { window: Some(WINDOW), short_context: Some(1000), ..SeededLayers::default() };
    DecodeCase { shape, seed: 5, spread_bits: 0, tied_head: true, layers, steps: Vec::new() }
}

/// With keys that are small enough for every visible value to count.
fn random_rows(shape: &Shape, positions: Range<u32>) -> KvRows {
    let mut rows = KvRows::zeroed(shape, positions.clone());
    // Its length is a prime, so that no two positions are alike.
    let pattern: Vec<i16> = (0..65_537).map(|index| (random64(positions.start.into(), index) as i16) >> 5).collect();
    for run in rows.keys.chunks_mut(pattern.len()).chain(rows.values.rchunks_mut(pattern.len())) {
        run.copy_from_slice(&pattern[..run.len()]);
    }
    rows.value_exponents.fill(8);
    rows
}

fn load(fabric: &dyn Fabric, model: &DecodeCase) -> Sequences {
    Sequences::load(fabric, &Arc::new(model.plan().unwrap())).unwrap()
}

fn a_ring_that_wraps_gives_the_bytes_of_a_cache_that_keeps_everything(fabric: &dyn Fabric) {
    let model = model(2);
    let run = |fabric: &dyn Fabric| {
        let mut sequences = load(fabric, &model);
        let mut logits = Vec::new();
        let mut step = |sequences: &mut Sequences, runs: &[_]| logits.push(sequences.step(&model.rows(runs)).unwrap());
        sequences.write_kv(Slot(0), &random_rows(&model.shape, 0..3 * KEPT - 3)).unwrap();
        step(&mut sequences, &[(0, 3 * KEPT - 3, 6, 6), (1, 0, 2, 1)]);
        let moved = sequences.read_kv(Slot(0), 0..3 * KEPT + 3).unwrap();
        sequences.write_kv(Slot(2), &moved).unwrap();
        // As far back as it may go, beside a copy that goes on.
        step(&mut sequences, &[(0, 3 * KEPT + 3 - SPARE_POSITIONS, 2, 2), (2, 3 * KEPT + 3, 2, 2)]);
        step(&mut sequences, &[(0, 0, 3, 3)]);
        (logits, moved)
    };
    assert!(run(fabric) == run(&*reference()), "on {:?}", fabric.info());
}
on_every_fabric!(a_ring_that_wraps_gives_the_bytes_of_a_cache_that_keeps_everything);

#[test]
fn a_ring_may_take_several_of_webgpus_buffers() {
    // A buffer holds 252 positions of these heads, so the ring has two, and wraps at 504.
    let model = DecodeCase { shape: Shape { heads: 128, kv_heads: 128, head_dim: 256, ..model(1).shape }, ..model(1) };
    let rows = random_rows(&model.shape, 0..503);
    let run = |fabric: &dyn Fabric| {
        let mut sequences = load(fabric, &model);
        sequences.write_kv(Slot(0), &rows).unwrap();
        sequences.step(&model.rows(&[(0, 503, 2, 2)])).unwrap()
    };
    for fabric in variants(FabricKind::Webgpu) {
        assert_eq!(run(&*fabric), run(&*reference()));
    }
}

#[test]
fn a_long_sequence_takes_no_more_of_a_gpus_memory_than_a_window() {
    let model = model(1);
    for fabric in [FabricKind::Cuda, FabricKind::Webgpu].into_iter().flat_map(variants) {
        let mut sequences = load(&*fabric, &model);
        let mut device_bytes = Vec::new();
        for first in (0..8).map(|lap| lap * 2 * KEPT) {
            sequences.write_kv(Slot(0), &random_rows(&model.shape, first..first + 2 * KEPT)).unwrap();
            device_bytes.push(fabric.usage().device_bytes);
        }
        assert!(device_bytes.iter().all(|&bytes| bytes <= device_bytes[0]), "{device_bytes:?}");
    }
}

#[test]
fn a_slot_without_the_rows_that_a_position_needs_starts_again() {
    let model = model(2);
    let mut sequences = load(&*reference(), &model);
    let first_position = |sequences: &Sequences, slot: u64, wanted: u32| {
        sequences.rows_to_run(Slot(slot), |held| model.rows(&[(slot, held.min(wanted), 1, 1)]))[0].position
    };
    sequences.write_kv(Slot(0), &random_rows(&model.shape, 0..KEPT)).unwrap();
    assert_eq!(first_position(&sequences, 0, 1), 1);
    sequences.write_kv(Slot(0), &random_rows(&model.shape, KEPT..900)).unwrap();
    let earliest = 900 - SPARE_POSITIONS;
    assert_eq!([earliest - 1, earliest].map(|wanted| first_position(&sequences, 0, wanted)), [0, earliest]);
    assert!(sequences.step(&model.rows(&[(0, earliest - 1, 1, 1)])).is_err());

    // A move that is cut short has brought only zeros of the layer that slides.
    for (positions, expected) in [(0..300, 0), (300..900, 900)] {
        let rows = sequences.read_kv(Slot(0), positions).unwrap();
        sequences.write_kv(Slot(2), &rows).unwrap();
        assert_eq!(first_position(&sequences, 2, 900), expected);
    }

    // The odd slots take LongRoPE, and can use neither short rows nor a mix.
    for (long_ropes, expected) in [([true, true], 8), ([false, false], 0), ([false, true], 0)] {
        for (positions, long_rope) in [0..4, 4..8].into_iter().zip(long_ropes) {
            sequences.write_kv(Slot(1), &KvRows { long_rope, ..random_rows(&model.shape, positions) }).unwrap();
        }
        assert_eq!(first_position(&sequences, 1, 8), expected);
    }
}
