//! Which files hold a model's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::Error;
use crate::files::{is_plain, read_optional_text};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The files of the model in `folder`, sorted by name. As in transformers, a single file wins over an index.
pub(crate) fn files(folder: &Path) -> Result<Vec<String>, Error> {
    if folder.join(SINGLE_FILE).exists() {
        return Ok(vec![SINGLE_FILE.into()]);
    }
    let path = folder.join(INDEX_FILE);
    let index = read_optional_text(&path)?.ok_or_else(|| no_weights(&folder.display().to_string()))?;
    parse_index(&index).map_err(|detail| Error::malformed(&path, detail))
}

/// Transformers would apply an adapter that lies beside the weights.
pub(crate) fn refuse_adapter(folder: &Path) -> Result<(), Error> {
    match ["adapter_model.safetensors", "adapter_model.bin"].into_iter().find(|name| folder.join(name).exists()) {
        Some(name) if folder.join("adapter_config.json").exists() => Err(Error::Unsupported(format!(
            "the model has an adapter, {name}, which is not supported; merge it into the weights, or move it away"
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn no_weights(model: &str) -> Error {
    Error::NotFound(format!(
        "the model {model} has neither {SINGLE_FILE} nor {INDEX_FILE}; ONNX and pickled weights are not read"
    ))
}

fn parse_index(text: &str) -> Result<Vec<String>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let files: BTreeSet<String> = index.weight_map.into_values().collect();
    match files.iter().find(|file| !is_plain(file)) {
        Some(file) => Err(format!("{file:?} is not the name of a file beside it")),
        None if files.is_empty() => Err("it lists no tensor".into()),
        None => Ok(files.into_iter().collect()),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn an_index_gives_each_file_once_and_none_outside_its_folder(
            weight_map in prop::collection::btree_map("[a-z]{1,3}", "[ab]{1,2}|[ab./\\\\]{0,4}", 0..4),
        ) {
            let Ok(files) = parse_index(&serde_json::json!({"weight_map": weight_map}).to_string()) else {
                let is_odd = |file: &String| file.is_empty() || file.contains(['.', '/', '\\']);
                prop_assert!(weight_map.is_empty() || weight_map.values().any(is_odd));
                return Ok(());
            };
            prop_assert!(files.is_sorted_by(|a, b| a < b) && weight_map.values().all(|file| files.contains(file)));
            for file in files {
                prop_assert_eq!(Path::new(&file).components().collect::<Vec<_>>(), [Component::Normal(file.as_ref())]);
            }
        }
    }
}
