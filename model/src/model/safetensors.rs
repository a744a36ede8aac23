//! Loads a model as transformers saves it, from a folder or from the hub.

use std::path::Path;
use std::sync::Arc;

use super::request::LoadRequest;
use super::{Model, weight_count};
use crate::catalog::Entry;
use crate::chat::ChatTemplate;
use crate::config::{GenerationConfig, ModelConfig};
use crate::convert::{self, ConvertedModel, ModelCheckpoint};
use crate::digests::LoaderVersion;
use crate::files::SmallFile;
use crate::hub::HubSnapshot;
use crate::tokenizer::{ControlTokens, TokenizerFiles};
use crate::{Digests, Error, shards};

/// Whatever the small files can refuse is refused before any weights are downloaded. `kept` stands in for weights
/// that have been deleted.
pub(super) fn load(request: LoadRequest<'_>, kept: Option<&Entry>) -> Result<Model, Error> {
    let LoadRequest { name, folders, loader, progress, .. } = request;
    let is_here = kept.is_some() || Path::new(name).is_dir();
    let snapshot = if is_here { None } else { Some(HubSnapshot::open(name, folders, progress)?) };
    let folder = snapshot.as_ref().map(HubSnapshot::folder).or(kept.map(Entry::small_files)).unwrap_or(Path::new(name));
    let config_file = SmallFile::read(folder, "config.json")?;
    let config = ModelConfig::parse(&config_file, loader)?;
    request.check_fit(weight_count(&config))?;

    if let Some(snapshot) = &snapshot {
        snapshot.fetch_small_files()?;
        if loader == LoaderVersion::Current {
            snapshot.refuse_adapter()?;
            snapshot.check_small_files()?;
        }
    }
    let generation = GenerationConfig::read(folder, &config_file, loader)?;
    let files = TokenizerFiles::read(folder)?;
    let (tokenizer, named_tokens) = files.build(&config, loader)?;
    let chat_template = ChatTemplate::read(folder, &files.settings, &named_tokens, loader)?;
    let mut end_tokens = generation.end_tokens.unwrap_or_else(|| config.end_tokens.clone());
    let mut control_tokens = ControlTokens::default();
    if loader == LoaderVersion::Current {
        // Fine-tuned models often name the end of a turn in their tokenizer alone.
        if let Some(id) = named_tokens.get("eos_token").and_then(|name| tokenizer.id(name)) {
            end_tokens.push(id);
        }
        let turns = match &chat_template {
            Some(template) => template.sample_turns()?,
            None => String::new(),
        };
        control_tokens = ControlTokens::find(&tokenizer, &files.settings, &turns, &end_tokens);
    }

    if let Some(snapshot) = &snapshot {
        snapshot.fetch_weights()?;
    }
    let checkpoint = kept.map_or_else(|| ModelCheckpoint::open_safetensors(folder), Entry::checkpoint)?;
    if loader == LoaderVersion::Current {
        shards::refuse_adapter(folder)?;
    }
    let ConvertedModel { plan, weights_digest, weight_format, conversion } =
        convert::convert(checkpoint, &config, loader, folders, progress)?;
    let commit = snapshot.as_ref().map(HubSnapshot::commit);
    if kept.is_none() {
        request.record(commit, Some(folder), conversion);
    }
    let digests = Digests {
        weights: weights_digest,
        config: config.digest,
        generation_config: generation.digest,
        tokenizer: Some(files.tokenizer.digest()),
        chat_template: chat_template.as_ref().map(ChatTemplate::digest),
        tokenizer_config: files.tokenizer_config.as_ref().map(SmallFile::digest),
        special_tokens_map: files.special_tokens_map.as_ref().map(SmallFile::digest),
        added_tokens: files.added_tokens.as_ref().map(SmallFile::digest),
        commit: commit.map(String::from),
    };
    let sampling_defaults = generation.sampling_defaults;
    Ok(Model {
        plan: Arc::new(plan),
        weight_format,
        tokenizer,
        chat_template,
        chat_start_token: None,
        control_tokens,
        end_tokens,
        sampling_defaults,
        digests,
    })
}
