//! `usage`: the one place where OpenAI's SDK keeps extra fields, in streams too.

use serde_json::{Value, json};

use super::run::Job;

/// The strongest first.
const METHODS: [&str; 4] = ["measured", "apportioned", "calibrated", "estimated"];

pub(super) fn usage(job: &Job) -> Value {
    let (prompt_tokens, completion_tokens) = (job.prompt.len(), job.output.tokens.len());
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        "energy": job.energy,
        "receipt_id": job.id,
        "digest": job.output.digest,
        "fabric": job.fabric,
        "steps": job.steps,
        "seed": job.seed,
        "warnings": job.warnings,
        "cross_check": job.cross_check,
    })
}

/// Uncertainties are added in full, since the jobs' figures rest on the same calibration.
pub(super) fn total_usage(usages: &[&Value]) -> Value {
    if let [only] = usages {
        return (*only).clone();
    }
    let sum = |pointer| usages.iter().map(|usage| usage.pointer(pointer)?.as_u64()).sum::<Option<u64>>();
    let is_used = |method: &&str| usages.iter().any(|usage| usage["energy"]["method"] == *method);
    json!({
        "prompt_tokens": sum("/prompt_tokens"),
        "completion_tokens": sum("/completion_tokens"),
        "total_tokens": sum("/total_tokens"),
        "prompt_tokens_details": {"cached_tokens": sum("/prompt_tokens_details/cached_tokens")},
        "energy": {
            "method": METHODS.into_iter().rfind(is_used),
            "above_idle_uj": sum("/energy/above_idle_uj"),
            "total_uj": sum("/energy/total_uj"),
            "uncertainty_uj": sum("/energy/uncertainty_uj"),
        },
        "receipt_id": usages[0]["receipt_id"],
        "receipt_ids": usages.iter().map(|usage| usage["receipt_id"].clone()).collect::<Value>(),
    })
}
