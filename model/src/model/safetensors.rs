//! Loads a model as transformers saves it, from a folder or from the hub.

use std::path::Path;
use std::sync::Arc;

use super::Model;
use crate::chat::ChatTemplate;
use crate::config::{GenerationConfig, ModelConfig};
use crate::convert::{self, ConvertedModel, ModelCheckpoint};
use crate::digests::LoaderVersion;
use crate::files::SmallFile;
use crate::hub::HubSnapshot;
use crate::tokenizer::{ControlTokens, TokenizerFiles};
use crate::{Digests, Error, Folders, Progress, shards};

/// Whatever the small files can refuse is refused before any weights are downloaded.
pub(super) fn load(
    name: &str,
    folders: &Folders,
    loader: LoaderVersion,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Model, Error> {
    let snapshot = if Path::new(name).is_dir() { None } else { Some(HubSnapshot::open(name, folders, progress)?) };
    let folder = snapshot.as_ref().map_or(Path::new(name), HubSnapshot::folder);
    let config_file = SmallFile::read(folder, "config.json")?;
    let config = ModelConfig::parse(&config_file, loader)?;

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
    let checkpoint = ModelCheckpoint::open_safetensors(folder)?;
    if loader == LoaderVersion::Current {
        shards::refuse_adapter(folder)?;
    }
    let ConvertedModel { plan, weights_digest, weight_format } =
        convert::convert(checkpoint, &config, loader, &folders.converted, progress)?;
    let digests = Digests {
        weights: weights_digest,
        config: config.digest,
        generation_config: generation.digest,
        tokenizer: Some(files.tokenizer.digest()),
        chat_template: chat_template.as_ref().map(ChatTemplate::digest),
        tokenizer_config: files.tokenizer_config.as_ref().map(SmallFile::digest),
        special_tokens_map: files.special_tokens_map.as_ref().map(SmallFile::digest),
        added_tokens: files.added_tokens.as_ref().map(SmallFile::digest),
        commit: snapshot.as_ref().map(|snapshot| snapshot.commit().into()),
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
