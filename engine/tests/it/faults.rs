//! Failover, quarantine and lack of memory, on cards that go wrong after they have been admitted.

use std::sync::{Arc, Mutex};

use joulemux_engine::{ExecuteOptions, TokenSink};
use joulemux_protocol::{
    CrossCheckVerdict, ErrorCode, FabricStatus, JobError, JobOutcome, JobResponse, Receipt, StepRun,
};
use joulemux_scheduler::Reason;
use serde_json::{Value, json};

use crate::scripted::Fault;
use crate::{TestEngine, decode, job, with};

fn gemm(dtype: &str) -> Value {
    let square = json!({"dtype": dtype, "shape": [2, 2], "data": [1, 2, 3, 4]});
    json!({"op": "gemm", "a": square, "b": square})
}

fn on(fabric: &str, body: &Value) -> Value {
    with(body, json!({"fabric": fabric, "max_slowdown": 0}))
}

fn checked(body: &Value) -> Value {
    with(body, json!({"cross_check": true}))
}

impl TestEngine {
    fn truth(&self, body: &Value) -> Value {
        self.output(&on("reference", body))
    }

    fn status(&self, id: &str) -> FabricStatus {
        self.engine.fabrics().into_iter().find(|fabric| fabric.id == id).unwrap().status
    }

    /// What the log has under a job's id.
    fn receipt(&self, id: &str) -> Receipt {
        let bundle = self.engine.log().bundle(id).unwrap().unwrap();
        serde_json::from_value(bundle.unverified_predicate().unwrap()).unwrap()
    }

    /// Runs a job that gets no result, and returns its receipt too.
    fn failure(&self, body: &Value) -> (JobError, Receipt) {
        let job = job("", body).unwrap();
        let id = job.id.clone();
        (self.engine.run(job).unwrap_err(), self.receipt(&id))
    }
}

fn billed_fabrics(response: &JobResponse) -> Vec<&str> {
    response.energy.parts.iter().map(|part| &*part.fabric).collect()
}

#[test]
fn a_job_moves_from_a_card_that_fails_and_only_a_full_card_stays_admitted() {
    for (fault, cause, status) in [
        (Fault::OutOfMemory, "out of memory", FabricStatus::Admitted),
        (Fault::Lost, "was lost", FabricStatus::Unavailable),
        (Fault::Panic, "panicked", FabricStatus::Unavailable),
        (Fault::FlippedBit, "wrong result", FabricStatus::Quarantined),
    ] {
        let (machine, script) = TestEngine::with_cards(2, |config| config.models.clear());
        script.fail(0..1, fault);
        let moved = machine.run(&on("cuda", &gemm("int8"))).unwrap();
        assert_eq!(json!(moved.output), machine.truth(&gemm("int8")), "{fault:?}");
        assert_eq!(moved.route.reason, Reason::Failover);

        let [failure] = &machine.receipt(&moved.id).failures[..] else { panic!("{moved:?}") };
        assert!(failure.error.contains(cause), "{failure:?}");
        assert!(moved.warnings[0].contains(cause), "{moved:?}");
        assert_eq!(billed_fabrics(&moved), [&failure.fabric, &moved.fabric], "the failed attempt is billed");
        assert_eq!(machine.status(&failure.fabric), status);
        assert_eq!(machine.status(&moved.fabric), FabricStatus::Admitted);
    }
}

#[test]
fn a_job_that_cannot_move_leaves_a_receipt_with_its_energy() {
    let (machine, script) = TestEngine::with_cards(1, |_| ());
    for body in [gemm("float32"), decode(json!({}))] {
        script.fail(0..1, Fault::OutOfMemory);
        let (error, receipt) = machine.failure(&on("cuda", &body));
        assert_eq!(error.code, ErrorCode::FabricUnavailable);
        assert!(error.detail.contains("out of memory"), "{error}");
        assert_eq!(receipt.status, JobOutcome::Failed);
        assert_eq!(receipt.error.unwrap().code, ErrorCode::FabricUnavailable);
        assert!(receipt.energy.unwrap().above_idle_uj > 0);
        assert_eq!(machine.output(&on("cuda", &body)), machine.truth(&body), "the next job may fit");
    }
}

#[test]
fn a_generation_goes_on_elsewhere_after_any_step_and_streams_each_token_once() {
    let (machine, script) = TestEngine::with_cards(2, |_| ());
    let body = decode(json!({"temperature": 1, "seed": 4, "prefix_cache": false}));
    let expected = machine.truth(&body);
    for sound_steps in 0..12 {
        let streamed = Arc::new(Mutex::new(Vec::new()));
        let tokens = Arc::clone(&streamed);
        let mut job = job("", &on("cuda", &body)).unwrap();
        job.sink = Some(TokenSink::new(move |event| tokens.lock().unwrap().push(event.token)));
        script.fail(sound_steps..sound_steps + 1, Fault::OutOfMemory);

        let response = machine.engine.run(job).unwrap();
        assert_eq!(json!(response.output), expected, "after {sound_steps}");
        assert_eq!(json!(*streamed.lock().unwrap()), expected["tokens"]);
        let [failure] = &machine.receipt(&response.id).failures[..] else { panic!("{response:?}") };
        let steps = response.steps.unwrap();
        assert_ne!(steps.last().unwrap().fabric, failure.fabric);
        assert_eq!(steps.iter().map(|StepRun { count, .. }| count).sum::<u32>(), 12);
    }
}

#[test]
fn a_cross_check_replaces_a_wrong_result_and_the_quarantine_lasts_until_the_card_passes_again() {
    for (body, fault, redone_on) in [
        (gemm("float32"), Fault::FlippedBit, "cpu"),
        (gemm("float32"), Fault::NotANumber, "reference"),
        (gemm("int8"), Fault::FlippedBit, "cpu"),
        (decode(json!({})), Fault::FlippedBit, "cpu"),
    ] {
        let (machine, script) = TestEngine::with_cards(1, |_| ());
        assert!(machine.run(&checked(&on("cuda", &body))).unwrap().cross_check.unwrap().agreed);
        script.fail_from_now(fault);
        let caught = machine.run(&checked(&on("cuda", &body))).unwrap();
        assert_eq!(json!(caught.output), machine.truth(&body), "{body}");
        assert_eq!(caught.fabric, redone_on);
        let verdict = caught.cross_check.unwrap();
        assert!(!verdict.agreed);
        assert_eq!(verdict.quarantined, ["cuda:0"]);
        assert_eq!(machine.run(&on("cuda", &body)).unwrap_err().code, ErrorCode::FabricUnavailable);

        assert!(machine.engine.readmit("cuda:0").unwrap_err().detail.contains("stays quarantined"));
        script.repair();
        let machine = machine.restart();
        assert_eq!(machine.status("cuda:0"), FabricStatus::Quarantined, "a restart does not end it");
        machine.engine.readmit("cuda:0").unwrap();
        assert_eq!(machine.status("cuda:0"), FabricStatus::Admitted);
    }
}

#[test]
fn the_reference_blames_a_wrong_second_fabric_and_not_the_first() {
    let (machine, script) = TestEngine::with_cards(1, |config| config.models.clear());
    script.fail_from_now(Fault::FlippedBit);
    let response = machine.run(&checked(&on("cpu", &gemm("float32")))).unwrap();
    let quarantined = vec!["cuda:0".into()];
    assert_eq!(response.cross_check, Some(CrossCheckVerdict { fabric: "cuda:0".into(), agreed: false, quarantined }));
    assert_eq!(json!(response.output), machine.truth(&gemm("float32")));
    assert_eq!(machine.status("cpu"), FabricStatus::Admitted);
    assert_eq!(machine.engine.statistics().mismatches, 1);
}

#[test]
fn a_card_that_turns_bad_signs_only_until_its_next_scheduled_probe() {
    for body in [gemm("float32"), decode(json!({}))] {
        let (machine, script) = TestEngine::with_cards(1, |config| config.cross_check_ppm = 1);
        // No cross-check can run, so the probe alone must catch it.
        let alone = with(&on("cuda", &body), json!({"exclude": ["cpu", "reference"]}));
        machine.run(&alone).unwrap();
        machine.run(&alone).unwrap();
        script.fail_from_now(Fault::FlippedBit);
        let signed: Vec<Value> =
            (0..5).filter_map(|_| machine.run(&alone).ok()).map(|wrong| json!(wrong.output)).collect();
        assert_eq!(signed.len(), 1, "probes come at results 2 and 4");
        assert_ne!(signed[0], machine.truth(&body), "the fault had begun");
        assert_eq!(machine.status("cuda:0"), FabricStatus::Quarantined);
    }
}

#[test]
fn a_card_that_turned_bad_between_two_starts_signs_nothing() {
    let (machine, script) = TestEngine::with_cards(1, |config| config.models.clear());
    script.fail_from_now(Fault::FlippedBit);
    let machine = machine.restart();
    assert_eq!(machine.status("cuda:0"), FabricStatus::Quarantined);
    assert_eq!(machine.run(&on("cuda", &gemm("float32"))).unwrap_err().code, ErrorCode::FabricUnavailable);
}

#[test]
fn a_sampled_check_quarantines_the_card_of_an_answered_job() {
    let (machine, script) = TestEngine::with_cards(1, |config| config.cross_check_ppm = 1_000_000);
    script.fail(0..1, Fault::FlippedBit);
    let wrong = machine.run(&on("cuda", &gemm("float32"))).unwrap();
    assert_eq!(billed_fabrics(&wrong), ["cuda:0"], "the check is billed apart");
    // Stopping waits for the check. The card is sound again, so only a stored quarantine can hold it back.
    let machine = machine.restart();
    assert_eq!(machine.status("cuda:0"), FabricStatus::Quarantined);
}

#[test]
fn a_result_that_is_discarded_before_signing_is_still_billed() {
    let machine = TestEngine::on("cpu");
    let job = job("", &with(&gemm("int8"), json!({"output": "ref"}))).unwrap();
    let prepared = machine.engine.prepare(&job, &|_| unreachable!("nothing is stored")).unwrap();
    let mut unsigned = machine.engine.execute(prepared, ExecuteOptions::default()).unwrap();
    assert_eq!(unsigned.tensor_to_store().unwrap().0.shape(), [2, 2]);
    assert_eq!(machine.engine.log().bundle(&job.id).unwrap(), None, "nothing is logged before it is signed");

    unsigned.fail(JobError::new(ErrorCode::Unavailable, "the disk is full"));
    assert_eq!(machine.engine.sign(unsigned).unwrap_err().detail, "the disk is full");
    let receipt = machine.receipt(&job.id);
    assert_eq!(receipt.status, JobOutcome::Failed);
    assert_eq!(receipt.output, None);
    assert!(receipt.energy.unwrap().above_idle_uj > 0);
}
