//! Whether the integers suit a model: one text through the decode step, and through the same file in float32.

use joulemux_fabrics::{Fabric, RunError, Sequences, StepOutput};
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
use joulemux_model::{FloatModel, Folders, Model, Progress};
use serde::Serialize;

/// Prose, code, sums and a few languages, in about 500 tokens.
const TEXT: &str = include_str!("text.txt");
/// A tokenizer that knows few words makes many more tokens of it.
const MAX_TOKENS: usize = 512;
/// About four times what 8-bit weights cost the real models that have been measured.
pub const MAX_MEAN_KL_NATS: f64 = 0.02;

/// How far a model's logits are from those of float32.
#[derive(Clone, Debug, Serialize)]
pub struct ModelCheck {
    /// How many positions were compared.
    pub tokens: usize,
    /// The divergence of the decode step's distribution from float32's, in nats.
    pub mean_kl: f64,
    /// The share of positions, from 0 to 1, at which both have the same likeliest token.
    pub same_top: f64,
    /// The number of positions at which a value left its range, so that a job would fail.
    pub saturations: usize,
    /// What the first of those was.
    pub first_saturation: Option<String>,
}

impl ModelCheck {
    /// Why the model would be served badly, if it would.
    pub fn fault(&self) -> Option<String> {
        if let Some(cause) = &self.first_saturation {
            return Some(format!(
                "at {} of {} positions a value is out of range: {cause}",
                self.saturations, self.tokens
            ));
        }
        (self.mean_kl > MAX_MEAN_KL_NATS).then(|| {
            format!("its mean KL from float32 is {:.4} nats, over the limit of {MAX_MEAN_KL_NATS}", self.mean_kl)
        })
    }
}

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages describe them")]
pub enum ModelCheckError {
    #[error(transparent)]
    Model(#[from] joulemux_model::Error),
    #[error(transparent)]
    Run(#[from] RunError),
    #[error("the model's tokenizer makes no token of its vocabulary from the text")]
    NoTokens,
    #[error("the model overflows in float32 too")]
    NotFinite,
}

/// Loads the model, and compares it on `fabric` with float32 on the host.
pub fn check_model(
    name: &str,
    folders: &Folders,
    fabric: &dyn Fabric,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ModelCheck, ModelCheckError> {
    let model = Model::load(name, folders, progress)?;
    let float_model = FloatModel::open(name, folders, progress)?;
    let shape = model.plan().shape();
    let mut tokens = model.encode(TEXT)?;
    tokens.retain(|&token| (token as usize) < shape.vocabulary);
    tokens.truncate(MAX_TOKENS.min(shape.context));
    if tokens.is_empty() {
        return Err(ModelCheckError::NoTokens);
    }
    let states = float_model.final_states(&tokens, progress)?;

    let mut sequences = Sequences::load(fabric, model.plan()).map_err(RunError::from)?;
    let long_rope = model.plan().takes_long_rope(tokens.len());
    let row = |(position, &token)| Row { slot: Slot(0), position, token, wants_logits: true, long_rope };
    let rows: Vec<Row> = (0..).zip(&tokens).map(row).collect();
    let mut kl_sum = 0.0;
    let mut same_tops = 0;
    let mut saturations = Vec::new();
    // A step at a time, since the logits of the whole text would take more memory than the rest of the float pass.
    for (rows, states) in rows.chunks(MAX_STEP_ROWS).zip(states.chunks(MAX_STEP_ROWS * shape.hidden)) {
        let expected = float_model.logits(states)?;
        let StepOutput { logits, flags } = sequences.step_unchecked(rows)?;
        let pairs = expected.chunks(shape.vocabulary).zip(logits.chunks(shape.vocabulary));
        for ((expected, logits_q16), flags) in pairs.zip(flags) {
            saturations.extend(Sequences::saturation(logits_q16, flags));
            let expected = log_softmax(expected.iter().map(|&logit| f64::from(logit)).collect());
            let actual = log_softmax(logits_q16.iter().map(|&logit| f64::from(logit) / 65_536.0).collect());
            kl_sum += kl_nats(&expected, &actual);
            same_tops += u32::from(top(&expected) == top(&actual));
        }
    }
    if !kl_sum.is_finite() {
        return Err(ModelCheckError::NotFinite);
    }
    Ok(ModelCheck {
        tokens: tokens.len(),
        mean_kl: kl_sum / tokens.len() as f64,
        same_top: f64::from(same_tops) / tokens.len() as f64,
        saturations: saturations.len(),
        first_saturation: saturations.first().map(ToString::to_string),
    })
}

fn log_softmax(mut logits: Vec<f64>) -> Vec<f64> {
    let largest = logits[top(&logits)];
    let log_sum = largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
    for logit in &mut logits {
        *logit -= log_sum;
    }
    logits
}

/// Of two lists of log-probabilities.
fn kl_nats(expected: &[f64], actual: &[f64]) -> f64 {
    expected.iter().zip(actual).map(|(expected, actual)| expected.exp() * (expected - actual)).sum()
}

/// Ties go to the lowest id.
fn top(logits: &[f64]) -> usize {
    (1..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kl_weighs_by_the_float_distribution_and_ignores_an_offset() {
        let expected = log_softmax(vec![1000.0, 1000.0]);
        let actual = log_softmax(vec![-5.0, -5.0 + 3f64.ln()]);
        assert!((kl_nats(&expected, &actual) - (4.0f64 / 3.0).ln() / 2.0).abs() < 1e-12);
        assert_eq!((top(&expected), top(&actual)), (0, 1));
    }
}
