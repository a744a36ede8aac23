//! Loads a GGUF file, which holds the weights, the tokenizer and the chat template.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::Model;
use crate::chat::ChatTemplate;
use crate::config::ModelConfig;
use crate::convert::{self, ConvertedModel, ModelCheckpoint};
use crate::digests::LoaderVersion;
use crate::gguf::{self, Header};
use crate::hub::GgufSnapshot;
use crate::tokenizer::{ControlTokens, GgufTokenizer};
use crate::{Digests, Error, Folders, Progress, SamplingDefaults, shards};

/// All that a file's header says of a model.
struct Description {
    config: ModelConfig,
    tokenizer: GgufTokenizer,
    chat_template: Option<ChatTemplate>,
    control_tokens: ControlTokens,
    sampling_defaults: SamplingDefaults,
}

impl Description {
    fn read(header: &Header) -> Result<Self, Error> {
        let config = ModelConfig::from_gguf(header)?;
        header.refuse_unreadable_types()?;
        let tokenizer = GgufTokenizer::build(&header.metadata)?;
        let chat_template = ChatTemplate::from_gguf(&header.metadata, tokenizer.named_tokens.clone())?;
        let turns = chat_template.as_ref().map(ChatTemplate::sample_turns).transpose()?.unwrap_or_default();
        let control_tokens = ControlTokens::find(&tokenizer.tokenizer, &Value::Null, &turns, &tokenizer.end_tokens);
        let sampling_defaults = SamplingDefaults::from_gguf(&header.metadata)?;
        Ok(Self { config, tokenizer, chat_template, control_tokens, sampling_defaults })
    }
}

/// `OWNER/NAME:QUANT`. Whatever the header can refuse is refused before the weights are downloaded.
pub(super) fn download(
    name: &str,
    folders: &Folders,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Model, Error> {
    let snapshot = GgufSnapshot::open(name, folders, progress)?;
    let path = snapshot.path();
    if let Some(start) = snapshot.preview() {
        refuse_unsupported(&path, start)?;
    }
    snapshot.fetch()?;
    let mut model = load(&path, folders, progress)?;
    model.digests.commit = Some(snapshot.commit().into());
    Ok(model)
}

/// No digest has checked these bytes, so other faults are left for the whole file to show.
fn refuse_unsupported(path: &Path, start: impl Read) -> Result<(), Error> {
    match Header::read(path, BufReader::new(start)).and_then(|header| Description::read(&header)) {
        Err(refusal @ Error::Unsupported(_)) => Err(refusal),
        _ => Ok(()),
    }
}

/// `path` is a whole file, or the first part of a split one.
pub(super) fn load(path: &Path, folders: &Folders, progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Model, Error> {
    let parts = gguf::open(path)?;
    let Description { config, tokenizer, chat_template, control_tokens, sampling_defaults } =
        Description::read(&parts[0].header)?;
    for part in &parts[1..] {
        part.header.refuse_unreadable_types()?;
    }
    let checkpoint = ModelCheckpoint::from_gguf(path, parts)?;
    let ConvertedModel { plan, weights_digest, weight_format } =
        convert::convert(checkpoint, &config, LoaderVersion::Current, &folders.converted, progress)?;
    let digests = Digests {
        weights: weights_digest,
        config: config.digest,
        chat_template: chat_template.as_ref().map(ChatTemplate::digest),
        ..Digests::default()
    };
    Ok(Model {
        plan: Arc::new(plan),
        weight_format,
        tokenizer: tokenizer.tokenizer,
        chat_template,
        chat_start_token: tokenizer.start_token,
        control_tokens,
        end_tokens: tokenizer.end_tokens,
        sampling_defaults,
        digests,
    })
}

/// Says which file to name, if the folder's only weights are GGUF files.
pub(super) fn refuse_folder(folder: &Path) -> Result<(), Error> {
    let names = gguf::models_in(folder);
    let Some(first) = names.first().filter(|_| shards::files(folder).is_err()) else { return Ok(()) };
    Err(Error::NotFound(format!(
        "the folder {} holds GGUF files ({}); name one of them, as in {}",
        folder.display(),
        names.join(", "),
        folder.join(first).display()
    )))
}
