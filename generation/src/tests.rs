//! Steps a generation by hand, to reach states that a job meets only by chance.

use std::sync::Arc;

use joulemux_fabrics::{FabricKind, Options, Sequences, discover};
use joulemux_model::{Folders, Model};
use joulemux_protocol::{ErrorCode, FinishReason, JobRequest, Task, Transcript};
use serde_json::{Value, json};

use crate::{Divergence, Generation, GenerationSpec};

const PROMPT: &str = "Twenty-six bytes of prompt";

struct Stepper {
    model: Arc<Model>,
    sequences: Sequences,
}

impl Stepper {
    fn new() -> Self {
        let model = Arc::new(Model::load("synthetic:tiny", &Folders::from_env(), &|_| ()).unwrap());
        let cpu = discover(FabricKind::Cpu, &Options::default()).unwrap().remove(0)().unwrap();
        Self { sequences: Sequences::load(&*cpu, model.plan()).unwrap(), model }
    }

    fn generation(&self, fields: &Value) -> Generation {
        let mut job = json!({"op": "decode", "model": "", "prompt": PROMPT, "temperature": 1, "seed": 7});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let Task::Decode(task) = JobRequest::parse(job.to_string().as_bytes(), 0).unwrap().task else { unreachable!() };
        let spec = GenerationSpec::new(&task, &self.model, &mut Vec::new()).unwrap();
        Generation::new(Arc::clone(&self.model), spec)
    }

    /// Runs up to `passes` passes of up to `chunk_rows` rows.
    fn advance(&mut self, generation: &mut Generation, chunk_rows: usize, passes: usize) -> Transcript {
        for _ in 0..passes {
            if generation.steps_left() > 0 {
                let mut rows = self.sequences.rows_to_run(generation.slot(), |held| generation.next_rows(held));
                rows.truncate(chunk_rows);
                generation.accept_logits(&rows, &self.sequences.step(&rows).unwrap());
            }
        }
        generation.transcript([0; 32])
    }

    fn run(&mut self, fields: &Value, chunk_rows: usize) -> Transcript {
        self.advance(&mut self.generation(fields), chunk_rows, 100)
    }

    fn recompute(&mut self, transcript: &Transcript) -> Result<(), Divergence> {
        let mut again = Generation::recomputing(Arc::clone(&self.model), transcript).unwrap();
        assert_eq!(again.steps_left(), 1);
        self.advance(&mut again, 128, 1);
        assert_eq!((again.steps_done(), again.steps_left()), (1, 0));
        again.compare()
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
    assert_eq!(JobRequest::parse(job.as_bytes(), 0).unwrap_err().code, ErrorCode::TooLarge);
}

#[test]
fn neither_chunks_nor_a_lost_cache_change_the_output() {
    let mut stepper = Stepper::new();
    for fields in kinds() {
        let whole = json!(stepper.run(&fields, 128).output);
        for chunk_rows in [1, 7] {
            assert_eq!(json!(stepper.run(&fields, chunk_rows).output), whole);
        }
        let mut generation = stepper.generation(&fields);
        for passes in [2, 5] {
            stepper.advance(&mut generation, 7, passes);
            stepper.sequences.release(generation.slot());
        }
        assert_eq!(json!(stepper.advance(&mut generation, 7, 100).output), whole);
    }
}

#[test]
fn a_generation_cancelled_after_any_pass_is_recomputed_alike() {
    let mut stepper = Stepper::new();
    for (fields, passes) in kinds().iter().flat_map(|fields| (0..16).map(move |passes| (fields, passes))) {
        let mut generation = stepper.generation(fields);
        stepper.advance(&mut generation, 5, passes);
        assert_eq!(stepper.recompute(&generation.transcript([0; 32])), Ok(()));
        stepper.advance(&mut generation, 5, 1);
        generation.cancel();
        let transcript = stepper.advance(&mut generation, 5, 100);
        assert_eq!(generation.was_cancelled(), transcript.output.finish_reason == FinishReason::Cancelled);
        assert!(generation.cached_tokens().len() <= stepper.sequences.held(generation.slot()) as usize);
        assert!(generation.steps_done() as usize <= passes + 1);
        assert_eq!(stepper.recompute(&transcript), Ok(()), "{fields} after {passes}");
    }
}

#[test]
fn recomputing_names_what_was_changed() {
    type Edit = fn(&mut Transcript);
    let mut stepper = Stepper::new();
    let honest = stepper.run(&json!({"max_tokens": 9, "logprobs": 1}), 128);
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
        assert_eq!(stepper.recompute(&claim), Err(divergence));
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
        assert!(Generation::recomputing(Arc::clone(&stepper.model), &claim).is_err());
    }
}
