//! Reads `config.json`, and refuses by name whatever would make the answers wrong.

use std::fs;
use std::path::Path;

use joulemux_kernels::decode::Shape;
use joulemux_kernels::tables::ONE;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Error;
use crate::model::{read_optional, sha256_hex};

pub(crate) struct Config {
    pub(crate) shape: Shape,
    pub(crate) tied_head: bool,
    pub(crate) rope_theta_q60: i128,
    /// Epsilon times the hidden size, in Q48.
    pub(crate) norm_epsilon: u64,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) digest: String,
}

#[derive(Deserialize)]
struct LlamaJson<'a> {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(borrow)]
    rms_norm_eps: &'a RawValue,
    rope_theta: Option<&'a RawValue>,
    rope_parameters: Option<RopeJson<'a>>,
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
struct RopeJson<'a> {
    #[serde(borrow)]
    rope_theta: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token id or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl From<TokenIds> for Vec<u32> {
    fn from(ids: TokenIds) -> Self {
        match ids {
            TokenIds::One(id) => vec![id],
            TokenIds::Many(ids) => ids,
        }
    }
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("config.json");
        let text = fs::read_to_string(&path).map_err(Error::file(&path))?;
        check_features(&serde_json::from_str(&text).map_err(|error| Error::malformed(&path, error))?)?;
        let json: LlamaJson<'_> = serde_json::from_str(&text).map_err(|error| Error::malformed(&path, error))?;
        let heads = json.num_attention_heads;
        let shape = Shape {
            layers: json.num_hidden_layers,
            hidden: json.hidden_size,
            intermediate: json.intermediate_size,
            heads,
            kv_heads: json.num_key_value_heads.unwrap_or(heads),
            head_dim: json.head_dim.unwrap_or(json.hidden_size / heads.max(1)),
            vocabulary: json.vocab_size,
            context: json.max_position_embeddings,
        };
        shape.check()?;

        let theta = json.rope_parameters.and_then(|rope| rope.rope_theta).or(json.rope_theta);
        let theta = theta.map_or("10000", RawValue::get);
        let rope_theta_q60 = scaled_decimal(theta, ONE).filter(|theta| (ONE..ONE << 40).contains(theta));
        let epsilon = json.rms_norm_eps.get();
        let norm_epsilon = scaled_decimal(epsilon, (shape.hidden as i128) << 48);
        let norm_epsilon = norm_epsilon.filter(|epsilon| (1 << 32..=1 << 52).contains(epsilon));
        let out_of_range = |name, value| Error::Unsupported(format!("the model's {name} of {value} is out of range"));
        Ok(Self {
            shape,
            tied_head: json.tie_word_embeddings,
            rope_theta_q60: rope_theta_q60.ok_or_else(|| out_of_range("rope_theta", theta))?,
            norm_epsilon: norm_epsilon.ok_or_else(|| out_of_range("rms_norm_eps", epsilon))? as u64,
            end_tokens: json.eos_token_id.map(Vec::from).unwrap_or_default(),
            digest: sha256_hex(text.as_bytes()),
        })
    }
}

/// The end tokens of `generation_config.json`, which take the place of those in `config.json`.
pub(crate) fn generation_end_tokens(folder: &Path) -> Result<Option<Vec<u32>>, Error> {
    #[derive(Deserialize)]
    struct GenerationJson {
        eos_token_id: Option<TokenIds>,
    }
    let path = folder.join("generation_config.json");
    let Some(text) = read_optional(&path)? else { return Ok(None) };
    let json: GenerationJson = serde_json::from_str(&text).map_err(|error| Error::malformed(&path, error))?;
    Ok(json.eos_token_id.map(Vec::from))
}

fn check_features(config: &Value) -> Result<(), Error> {
    let refuse = |name: &str, value: &Value, supported: &Value| {
        Err(Error::Unsupported(format!("the model's {name} is {value}, and only {supported} is supported")))
    };
    if config["model_type"] != "llama" {
        return refuse("model_type", &config["model_type"], &"llama".into());
    }
    let optional: [(&str, Value); 9] = [
        ("/hidden_act", "silu".into()),
        ("/attention_bias", false.into()),
        ("/mlp_bias", false.into()),
        ("/rope_interleaved", false.into()),
        ("/rope_scaling/rope_type", "default".into()),
        ("/rope_scaling/type", "default".into()),
        ("/rope_parameters/rope_type", "default".into()),
        ("/sliding_window", Value::Null),
        ("/quantization_config", Value::Null),
    ];
    for (pointer, supported) in optional {
        if let Some(value) = config.pointer(pointer).filter(|value| !value.is_null() && **value != supported) {
            return refuse(&pointer[1..].replace('/', "."), value, &supported);
        }
    }
    Ok(())
}

/// `floor(number * scale)` for a JSON number read as an exact decimal, if that fits.
fn scaled_decimal(number: &str, scale: i128) -> Option<i128> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let scaled = format!("{whole}{fraction}").parse::<i128>().ok()?.checked_mul(scale)?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len() as i32)?;
    let power = 10i128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 { Some(scaled / power) } else { scaled.checked_mul(power) }
}

#[cfg(test)]
mod tests {
    use super::scaled_decimal;

    #[test]
    fn decimals_are_exact() {
        for spelling in ["1e-05", "0.00001", "10E-6", "1.0e-5"] {
            assert_eq!(scaled_decimal(spelling, 1 << 70), Some((1 << 70) / 100_000));
        }
        assert_eq!(scaled_decimal("5e+5", 2), Some(1_000_000));
        assert_eq!(scaled_decimal("1e400", 2), None);
        assert_eq!(scaled_decimal("\"1\"", 2), None);
    }
}
