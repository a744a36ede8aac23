//! Loads a GGUF file, which holds the weights, the tokenizer and the chat template.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::request::LoadRequest;
use super::{Model, weight_count};
use crate::catalog::Entry;
use crate::chat::ChatTemplate;
use crate::config::ModelConfig;
use crate::convert::{self, Conversion, ConvertedModel, ModelCheckpoint};
use crate::digests::LoaderVersion;
use crate::gguf::{self, Header};
use crate::hub::GgufSnapshot;
use crate::tensor::{FileTensor, TensorType};
use crate::tokenizer::{ControlTokens, GgufTokenizer};
use crate::{Digests, Error, SamplingDefaults, shards};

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
pub(super) fn download(request: LoadRequest<'_>) -> Result<Model, Error> {
    let snapshot = GgufSnapshot::open(request.name, request.folders, request.progress)?;
    let path = snapshot.path();
    if let Some(start) = snapshot.preview() {
        refuse_by_header(request, &path, start)?;
    }
    snapshot.fetch()?;
    load(request, &path, Some(snapshot.commit()))
}

/// No digest has checked these bytes, so other faults are left for the whole file to show.
fn refuse_by_header(request: LoadRequest<'_>, path: &Path, start: impl Read) -> Result<(), Error> {
    match Header::read(path, BufReader::new(start)).and_then(|header| describe(request, &header)) {
        Err(refusal @ (Error::Unsupported(_) | Error::TooLarge { .. })) => Err(refusal),
        _ => Ok(()),
    }
}

fn describe(request: LoadRequest<'_>, header: &Header) -> Result<Description, Error> {
    let description = Description::read(header)?;
    // Floats become a byte each. Of a split file's other parts it is only known that no type has under four bits.
    let size_bytes = |tensor: &FileTensor| match tensor.tensor_type {
        TensorType::Float(float_type) => (tensor.span.end - tensor.span.start) / float_type.value_bytes() as u64,
        _ => tensor.span.end - tensor.span.start,
    };
    let listed_bytes = header.tensors.values().map(size_bytes).fold(0, u64::saturating_add);
    request.check_fit(listed_bytes.max(weight_count(&description.config) / 2))?;
    Ok(description)
}

/// `path` is a whole file, or the first part of a split one.
pub(super) fn load(request: LoadRequest<'_>, path: &Path, commit: Option<&str>) -> Result<Model, Error> {
    let parts = gguf::open(path)?;
    let description = describe(request, &parts[0].header)?;
    for part in &parts[1..] {
        part.header.refuse_unreadable_types()?;
    }
    let (mut model, conversion) = assemble(request, description, ModelCheckpoint::from_gguf(path, parts)?)?;
    request.record(commit, None, conversion);
    model.digests.commit = commit.map(String::from);
    Ok(model)
}

/// A model whose file has been deleted.
pub(super) fn load_kept(request: LoadRequest<'_>, kept: &Entry) -> Result<Model, Error> {
    let path = Path::new(request.name);
    let outline = kept.outline()?;
    let description = describe(request, &Header::read(path, &outline.bytes[..])?)?;
    Ok(assemble(request, description, outline.checkpoint(path)?)?.0)
}

fn assemble(
    request: LoadRequest<'_>,
    description: Description,
    checkpoint: ModelCheckpoint,
) -> Result<(Model, Conversion), Error> {
    let Description { config, tokenizer, chat_template, control_tokens, sampling_defaults } = description;
    let ConvertedModel { plan, weights_digest, weight_format, conversion } =
        convert::convert(checkpoint, &config, LoaderVersion::Current, request.folders, request.progress)?;
    let digests = Digests {
        weights: weights_digest,
        config: config.digest,
        chat_template: chat_template.as_ref().map(ChatTemplate::digest),
        ..Digests::default()
    };
    let model = Model {
        plan: Arc::new(plan),
        weight_format,
        tokenizer: tokenizer.tokenizer,
        chat_template,
        chat_start_token: tokenizer.start_token,
        control_tokens,
        end_tokens: tokenizer.end_tokens,
        sampling_defaults,
        digests,
    };
    Ok((model, conversion))
}

/// Says which file to name, if the folder's only weights are GGUF files or Ollama's blobs.
pub(super) fn refuse_folder(folder: &Path) -> Result<(), Error> {
    let is_ollama_store = |store: &Path| store.join("manifests").is_dir() && store.join("blobs").is_dir();
    if !folder.join("config.json").exists() && (is_ollama_store(folder) || is_ollama_store(&folder.join(".."))) {
        return Err(Error::NotFound(format!(
            "{} holds Ollama's models; name one's blob, which `ollama show --modelfile NAME` prints after FROM",
            folder.display()
        )));
    }
    let names = gguf::models_in(folder);
    let Some(first) = names.first().filter(|_| shards::files(folder).is_err()) else { return Ok(()) };
    Err(Error::NotFound(format!(
        "the folder {} holds GGUF files ({}); name one of them, as in {}",
        folder.display(),
        names.join(", "),
        folder.join(first).display()
    )))
}
