//! Steps a generation by hand, to reach states that a job meets only by chance.

use std::sync::Arc;

use joulemux_fabrics::{FabricKind, Options, Sequences, discover};
use joulemux_model::{Folders, Model};
use serde_json::{Value, json};

use super::{Divergence, Generation};
use crate::Request;
use crate::jobs::Task;
use crate::transcript::{FinishReason, Transcript};

const PROMPT: &str = "Twenty-six bytes of prompt";

struct Bench {
    model: Arc<Model>,
    sequences: Sequences,
}

impl Bench {
    fn new() -> Self {
        let model = Arc::new(Model::load("synthetic:tiny", &Folders::from_env(), &|_| ()).unwrap());
        let cpu = discover(FabricKind::Cpu, &Options::default()).unwrap().remove(0)().unwrap();
        Self { sequences: Sequences::load(&*cpu, model.plan()).unwrap(), model }
    }

    fn generation(&self, fields: &Value) -> Generation {
        let mut job = json!({"op": "decode", "model": "", "prompt": PROMPT, "temperature": 1, "seed": 7});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let Task::Decode(task) = Request::parse(job.to_string().as_bytes()).unwrap().task else { unreachable!() };
        Generation::new(&task, Arc::clone(&self.model), &mut Vec::new()).unwrap()
    }

    /// Runs up to `passes` passes of up to `chunk_rows` rows.
    fn advance(&mut self, generation: &mut Generation, chunk_rows: usize, passes: usize) -> Transcript {
        for _ in 0..passes {
            if generation.steps_left() > 0 {
                let mut rows = generation.next_rows(&self.sequences);
                rows.truncate(chunk_rows);
                generation.take(&rows, &self.sequences.step(&rows).unwrap());
            }
        }
        generation.transcript().unwrap()
    }

    fn run(&mut self, fields: &Value, chunk_rows: usize) -> Transcript {
        self.advance(&mut self.generation(fields), chunk_rows, 100)
    }

    fn follow(&mut self, transcript: &Transcript) -> Result<(), Divergence> {
        let mut follower = Generation::following(Arc::clone(&self.model), transcript).unwrap();
        assert_eq!((follower.steps_left(), follower.reusable_tokens()), (1, &[][..]));
        self.advance(&mut follower, 128, 1);
        assert_eq!((follower.steps_done(), follower.steps_left()), (1, 0));
        follower.agrees()
    }
}

fn kinds() -> [Value; 4] {
    [
        json!({"max_tokens": 9}),
        json!({"max_tokens": 9, "logprobs": 2, "score_prompt": true}),
        json!({"max_tokens": 0, "score_prompt": true}),
        json!({"max_tokens": 0, "score_prompt": true, "prompt": [5]}),
    ]
}

#[test]
fn a_prompt_too_large_for_any_model_is_refused_unread() {
    let job = format!(r#"{{"op": "decode", "model": "m", "prompt": "{}"}}"#, "x".repeat(16 << 20));
    assert_eq!(Request::parse(job.as_bytes()).unwrap_err().code, "too_large");
}

#[test]
fn neither_chunks_nor_a_lost_cache_change_the_output() {
    let mut bench = Bench::new();
    for fields in kinds() {
        let whole = json!(bench.run(&fields, 128).output);
        for chunk_rows in [1, 7] {
            assert_eq!(json!(bench.run(&fields, chunk_rows).output), whole);
        }
        let mut generation = bench.generation(&fields);
        for passes in [2, 5] {
            bench.advance(&mut generation, 7, passes);
            bench.sequences.release(generation.slot);
        }
        assert_eq!(json!(bench.advance(&mut generation, 7, 100).output), whole);
    }
}

#[test]
fn a_generation_cancelled_after_any_pass_is_followed() {
    let mut bench = Bench::new();
    for (fields, passes) in kinds().iter().flat_map(|fields| (0..16).map(move |passes| (fields, passes))) {
        let mut generation = bench.generation(fields);
        bench.advance(&mut generation, 5, passes);
        assert_eq!(bench.follow(&generation.transcript().unwrap()), Ok(()));
        generation.cancel.cancel();
        let transcript = bench.advance(&mut generation, 5, 100);
        assert_eq!(generation.was_cancelled(), transcript.output.finish_reason == FinishReason::Cancelled);
        assert!(generation.cached_tokens().len() <= bench.sequences.held(generation.slot) as usize);
        assert!(generation.steps_done() as usize <= passes + 1);
        assert_eq!(bench.follow(&transcript), Ok(()), "{fields} after {passes}");
    }
}

#[test]
fn a_follower_names_what_was_changed() {
    type Edit = fn(&mut Transcript);
    let mut bench = Bench::new();
    let honest = bench.run(&json!({"max_tokens": 9, "logprobs": 1}), 128);
    let edits: [(Edit, Divergence); 8] = [
        (|claim| claim.output.tokens[4] ^= 1, Divergence::Token(4)),
        (|claim| claim.output.digest.push('0'), Divergence::Digest),
        (|claim| claim.output.logprobs[8].logprob_q16 += 1, Divergence::Logprobs),
        (|claim| claim.output.text.push('!'), Divergence::Text),
        (|claim| claim.max_tokens = 8, Divergence::Ending),
        (|claim| claim.max_tokens = 10, Divergence::Ending),
        (|claim| claim.output.finish_reason = FinishReason::Stop, Divergence::Ending),
        (|claim| claim.stop = vec![claim.output.text.chars().take(1).collect()], Divergence::Ending),
    ];
    for (edit, divergence) in edits {
        let mut claim = honest.clone();
        edit(&mut claim);
        assert_eq!(bench.follow(&claim), Err(divergence));
    }
    let impossible: [Edit; 4] = [
        |claim| claim.prompt.clear(),
        |claim| claim.output.tokens.push(256),
        |claim| claim.output.tokens = vec![1; 2048],
        |claim| claim.sampling.temperature_q16 = 1,
    ];
    for edit in impossible {
        let mut claim = honest.clone();
        edit(&mut claim);
        assert!(Generation::following(Arc::clone(&bench.model), &claim).is_err());
    }
}
