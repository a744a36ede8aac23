//! Which layers of a `config.json` slide, and which have RoPE.

use std::num::NonZeroUsize;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::family::{Family, RopeUse, Windows};
use super::settings::Settings;
use crate::Error;

/// How many positions a token sees in a layer that slides.
pub(super) fn window(settings: &Settings<'_>, family: &Family) -> Result<Option<usize>, Error> {
    let is_off = family.windows == Windows::LaterLayers && settings.value("use_sliding_window") != true;
    if is_off || !settings.is_set("sliding_window") {
        return Ok(None);
    }
    match settings.value("sliding_window").as_u64() {
        Some(window @ 1..) => Ok(Some(window as usize)),
        _ => Err(settings.unsupported("sliding_window", "a count of tokens")),
    }
}

/// Whether each layer has RoPE.
pub(super) fn turning(settings: &Settings<'_>, family: &Family, layers: usize) -> Result<Vec<bool>, Error> {
    if family.rope != RopeUse::SomeLayers {
        return Ok(vec![true; layers]);
    }
    match per_layer::<u64>(settings, "no_rope_layers", layers)? {
        Some(marks) => Ok(marks.into_iter().map(|mark| mark != 0).collect()),
        None => Ok(all_but_every(settings.require("no_rope_layer_interval")?, layers)),
    }
}

/// Whether each layer slides, or `None` if the family has no rule for these settings.
pub(super) fn sliding(settings: &Settings<'_>, family: &Family, turning: &[bool]) -> Result<Option<Vec<bool>>, Error> {
    let layers = turning.len();
    if family.windows == Windows::Undefined {
        return Ok(None);
    }
    if let Some(kinds) = per_layer::<Value>(settings, "layer_types", layers)? {
        let listed: Vec<bool> = kinds.iter().map(|kind| kind == "sliding_attention").collect();
        let is_contradicted = family.windows == Windows::EveryLayer && listed.contains(&false);
        return Ok((!is_contradicted).then_some(listed));
    }
    Ok(Some(match family.windows {
        Windows::Undefined | Windows::EveryLayer => vec![true; layers],
        Windows::LaterLayers => {
            let first: usize = settings.require("max_window_layers")?;
            (0..layers).map(|layer| layer >= first).collect()
        }
        Windows::LayersWithoutRope => {
            let is_on = settings.value("use_sliding_window") == true;
            turning.iter().map(|&turns| is_on && !turns).collect()
        }
        Windows::Pattern => all_but_every(settings.require("sliding_window_pattern")?, layers),
    }))
}

/// True for each layer but the last of every `period`.
pub(super) fn all_but_every(period: NonZeroUsize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| number % period != 0).collect()
}

fn per_layer<T: DeserializeOwned>(settings: &Settings<'_>, name: &str, layers: usize) -> Result<Option<Vec<T>>, Error> {
    match settings.get::<Vec<T>>(name)? {
        Some(list) if list.len() < layers => Err(settings.unsupported(name, &format!("a list for {layers} layers"))),
        list => Ok(list.map(|list| list.into_iter().take(layers).collect())),
    }
}
