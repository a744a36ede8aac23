//! Gathers a tokenizer's added and special tokens from the four files that may list them.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::class::TokenizerClass;
use super::{NamedTokens, TokenizerFiles};
use crate::Error;
use crate::files::SmallFile;

const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Clone, Default, PartialEq, Deserialize)]
struct TokenSpec {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    /// If left out, only a token that is not special is normalised.
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
    /// Marks an object in `tokenizer_config.json`.
    #[serde(rename = "__type")]
    tag: Option<String>,
}

impl TokenSpec {
    fn special(content: &str) -> Self {
        Self { content: content.into(), special: true, ..Self::default() }
    }

    /// From a text, or from an object with flags.
    fn of(value: &Value) -> Option<Self> {
        value.as_str().map(Self::special).or_else(|| Self::deserialize(value).ok())
    }

    fn build(&self) -> AddedToken {
        let Self { content, single_word, lstrip, rstrip, normalized, special, .. } = self.clone();
        AddedToken { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

/// `None` is a token that a file says the model does not have.
type NamedSpecs = Vec<(String, Option<TokenSpec>)>;

#[derive(Default)]
pub(super) struct AddedTokens {
    /// By the ids that the files give them.
    listed: BTreeMap<u32, TokenSpec>,
    /// In the order in which they get ids, if the vocabulary lacks them.
    named: Vec<(String, TokenSpec)>,
    extra: Vec<TokenSpec>,
}

/// The parts of `tokenizer.json` that name tokens.
#[derive(Deserialize)]
struct TokenizerJson {
    #[serde(default)]
    added_tokens: Vec<ListedToken>,
    #[serde(default)]
    padding: Value,
}

#[derive(Deserialize)]
struct ListedToken {
    id: u32,
    #[serde(flatten)]
    token: TokenSpec,
}

impl AddedTokens {
    pub(super) fn read(files: &TokenizerFiles, class: TokenizerClass) -> Result<Self, Error> {
        let own: TokenizerJson = files.tokenizer.json()?;
        let mut tokens = Self::default();
        let mut named = NamedSpecs::new();
        let mut overriding = NamedSpecs::new();
        // The older name of the extra tokens counts only if no file has the newer.
        let mut extra = None;
        let mut additional = None;
        if let Some(file) = &files.tokenizer_config {
            // What this file says of a model's own names, in plain text, wins over `special_tokens_map.json`.
            let is_own = |(name, _): &(String, _)| !USUAL_NAMES.contains(&&**name) && files.settings[name].is_string();
            (overriding, named) = names(file, &files.settings)?.into_iter().partition(is_own);
            overriding.extend(own_names(&files.settings));
            extra = list(file, &files.settings["extra_special_tokens"])?;
            additional = list(file, &files.settings["additional_special_tokens"])?;
            if own_names(&files.settings).next().is_none() && extra.as_ref().is_none_or(Vec::is_empty) {
                extra = additional.take().or(extra);
            }
        }
        if let Some((file, listed)) = files.tokenizer_config.as_ref().zip(files.settings.get("added_tokens_decoder")) {
            // Transformers then looks in no other file.
            tokens.listed = BTreeMap::deserialize(listed).map_err(|error| file.malformed(error))?;
        } else {
            if let Some(file) = &files.special_tokens_map {
                let map = Value::Object(file.json()?);
                named.extend(names(file, &map)?);
                overriding.extend(own_names(&map));
                let special =
                    |tokens: Vec<TokenSpec>| tokens.into_iter().map(|token| TokenSpec { special: true, ..token });
                if let Some(more) = list(file, &map["extra_special_tokens"])? {
                    extra.get_or_insert_default().extend(special(more));
                }
                if let Some(others) = list(file, &map["additional_special_tokens"])? {
                    additional = Some(special(others).collect());
                }
            }
            if let Some(file) = &files.added_tokens {
                tokens.list_added_tokens(file.json()?, &named, extra.as_deref().unwrap_or_default());
            }
            tokens.listed.extend(own.added_tokens.into_iter().map(|ListedToken { id, token }| (id, token)));
        }
        tokens.extra = extra.or(additional).unwrap_or_default();
        let padding = own.padding["pad_token"].as_str().map(|content| ("pad_token", content));
        let defaults = padding.into_iter().chain(class.default_tokens());
        let defaults = defaults.map(|(name, content)| (name.into(), Some(TokenSpec::special(content))));
        tokens.named = resolve_names(defaults.chain(named).chain(overriding));
        Ok(tokens)
    }

    /// `added_tokens.json` has no flags, so they follow from what has been named so far. Transformers
    /// has not yet read the objects of `tokenizer_config.json` at that point.
    fn list_added_tokens(&mut self, ids: BTreeMap<String, u32>, named: &NamedSpecs, extra: &[TokenSpec]) {
        let named = resolve_names(named.iter().filter(|(name, _)| USUAL_NAMES.contains(&&**name)).cloned());
        for (content, id) in ids {
            let special = named
                .iter()
                .map(|(_, token)| token)
                .chain(extra)
                .any(|token| token.content == content && token.tag.is_none());
            self.listed.insert(id, TokenSpec { content, special, normalized: Some(!special), ..TokenSpec::default() });
        }
    }

    pub(super) fn named(&self) -> NamedTokens {
        self.named.iter().map(|(name, token)| (name.clone(), token.content.clone())).collect()
    }

    /// A token that the tokenizer already has keeps its id, and takes the flags that come last.
    pub(super) fn add_to(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
        class: TokenizerClass,
    ) -> tokenizers::Result<()> {
        let special = || self.named.iter().map(|(_, token)| token).chain(&self.extra);
        let mut known: HashSet<String> = tokenizer.get_added_vocabulary().get_vocab().keys().cloned().collect();
        known.extend(self.listed.values().map(|token| token.content.clone()));
        let mut unknown: Vec<&TokenSpec> = Vec::new();
        for token in special().filter(|token| !known.contains(&token.content)) {
            if !unknown.contains(&token) {
                unknown.push(token);
            }
        }
        let build = |token: &TokenSpec| {
            let is_named = self.named.iter().any(|(_, named)| named.content == token.content);
            TokenSpec { special: token.special || is_named, ..token.clone() }.build()
        };
        tokenizer.add_tokens(self.listed.values().chain(unknown).map(build))?;
        if class == TokenizerClass::Qwen2 {
            tokenizer.add_tokens(special().map(|token| TokenSpec::special(&token.content).build()))?;
        }
        Ok(())
    }
}

/// The settings that name a token. Others that end in `_token`, such as `add_bos_token`, are switches.
fn names(file: &SmallFile, settings: &Value) -> Result<NamedSpecs, Error> {
    let mut named = NamedSpecs::new();
    for (name, value) in settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
        let token = TokenSpec::of(value);
        let is_usual = USUAL_NAMES.contains(&&**name);
        if is_usual && token.is_none() && !value.is_null() {
            return Err(file.malformed(format!("{name} is {value}, which is no token")));
        }
        if is_usual || token.is_some() {
            named.push((name.clone(), token));
        }
    }
    Ok(named)
}

/// `extra_special_tokens`, if that is an object, whose names may be any.
fn own_names(settings: &Value) -> impl Iterator<Item = (String, Option<TokenSpec>)> {
    let named = settings["extra_special_tokens"].as_object().into_iter().flatten();
    named.map(|(name, value)| (name.clone(), TokenSpec::of(value)))
}

/// Each name keeps its first place, after the usual ones, and its last token.
fn resolve_names(named: impl Iterator<Item = (String, Option<TokenSpec>)>) -> Vec<(String, TokenSpec)> {
    let mut resolved: NamedSpecs = USUAL_NAMES.map(|name| (name.into(), None)).into();
    for (name, token) in named {
        match resolved.iter_mut().find(|(known, _)| *known == name) {
            Some((_, earlier)) => *earlier = token,
            None => resolved.push((name, token)),
        }
    }
    resolved.into_iter().filter_map(|(name, token)| Some((name, token?))).collect()
}

/// The tokens of a setting, if that is a list.
fn list(file: &SmallFile, setting: &Value) -> Result<Option<Vec<TokenSpec>>, Error> {
    let token = |value| TokenSpec::of(value).ok_or_else(|| file.malformed(format!("{value} is no token")));
    setting.as_array().map(|values| values.iter().map(token).collect()).transpose()
}

pub(super) fn named_in_first_release(settings: &Value) -> NamedTokens {
    let token = |name: &str| Some((name.into(), TokenSpec::of(&settings[name])?.content));
    ["bos_token", "eos_token", "pad_token", "unk_token"].into_iter().filter_map(token).collect()
}
