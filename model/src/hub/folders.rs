//! The Hugging Face variables, read as Python's client reads them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// Where models are kept and fetched from.
#[derive(Clone)]
pub struct Folders {
    /// The Hugging Face cache, shared with other tools.
    pub hub_cache: PathBuf,
    /// The hub's address, or `None` to stay offline.
    pub hub_url: Option<String>,
    /// Opens private and gated models. It is sent to `hub_url` alone.
    pub hub_token: Option<String>,
    /// How long the hub may stay silent before a request counts as failed.
    pub hub_timeout: Duration,
    /// Converted weights. They are made again if they are deleted, from the models' own files.
    pub converted: PathBuf,
    /// Which name has which converted weights, and the rest of each model.
    pub catalog: PathBuf,
}

impl Folders {
    /// The places that the Hugging Face variables and `JOULEMUX_CACHE` name, or their defaults.
    pub fn from_env() -> Self {
        Self::from_variables(&|name| env::var_os(name))
    }

    fn from_variables(variable: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let trimmed = |text: String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let text = |name| variable(name)?.into_string().ok().and_then(trimmed);
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(|value| expand(value, variable));
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());

        let cache = dirs::cache_dir().unwrap_or_else(env::temp_dir);
        let hub_home = path("HF_HOME").unwrap_or_else(|| cache.join("huggingface"));
        let own_cache = path("JOULEMUX_CACHE").unwrap_or_else(|| cache.join("joulemux"));
        let is_offline = text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_true);
        // This is where `hf auth login` leaves the token.
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home.join("token"));
        let token = || {
            let saved = || fs::read_to_string(token_file).ok().and_then(trimmed);
            text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved)
        };
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let timeout_s = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            hub_cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| hub_home.join("hub")),
            hub_url: if is_offline { None } else { Some(endpoint) },
            hub_token: if text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true) { None } else { token() },
            hub_timeout: timeout_s.filter(|&s| s > 0).map_or(DEFAULT_TIMEOUT, |s| Duration::from_secs(s.into())),
            converted: own_cache.join("models"),
            catalog: own_cache.join("catalog"),
        }
    }
}

/// Replaces a leading `~`, and each `$NAME` or `${NAME}` that is set. No shell has done so in a unit or a `.env` file.
fn expand(value: OsString, variable: &dyn Fn(&str) -> Option<OsString>) -> PathBuf {
    let Some(text) = value.to_str() else { return value.into() };
    let mut parts = text.split('$');
    let mut expanded = OsString::from(parts.next().unwrap_or_default());
    for part in parts {
        let name_bytes = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
        let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(name_bytes));
        match variable(name) {
            Some(value) => expanded.extend([value, rest.into()]),
            None => expanded.push(format!("${part}")),
        }
    }
    let home = variable("HOME").map(PathBuf::from).or_else(dirs::home_dir);
    match (Path::new(&expanded).strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => expanded.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Folders {
        let all = || variables.iter().chain(&[("HOME", "/home/ada"), ("SCRATCH", "/scratch")]);
        Folders::from_variables(&|name| all().find(|(set, _)| *set == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn paths_are_expanded_as_in_python() {
        for (hub_home, cache) in [
            ("~/hf", "/home/ada/hf/hub"),
            ("~", "/home/ada/hub"),
            ("$SCRATCH/hf", "/scratch/hf/hub"),
            ("${SCRATCH}2/$UNSET/a$", "/scratch2/$UNSET/a$/hub"),
            ("/a/~/b", "/a/~/b/hub"),
        ] {
            assert_eq!(with(&[("HF_HOME", hub_home)]).hub_cache, Path::new(cache));
        }
        let folders = with(&[("HUGGINGFACE_HUB_CACHE", "~/old"), ("JOULEMUX_CACHE", "~/own")]);
        assert_eq!([folders.hub_cache, folders.converted], ["/home/ada/old", "/home/ada/own/models"].map(Path::new));
    }

    #[test]
    fn no_token_is_sent_if_implicit_ones_are_turned_off() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "saved\n").unwrap();
        let home = ("HF_HOME", home.path().to_str().unwrap());
        let given = ("HF_TOKEN", "given");
        let off = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True");
        assert_eq!(with(&[home]).hub_token.as_deref(), Some("saved"));
        assert_eq!(with(&[home, given]).hub_token.as_deref(), Some("given"));
        assert_eq!(with(&[home, off]).hub_token, None);
        assert_eq!(with(&[home, given, off]).hub_token, None);
    }

    #[test]
    fn the_timeout_and_both_offline_switches_are_read() {
        let folders = with(&[("HF_HOME", "none"), ("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_DOWNLOAD_TIMEOUT", "7")]);
        assert_eq!((folders.hub_url, folders.hub_timeout), (None, Duration::from_secs(7)));
    }
}
