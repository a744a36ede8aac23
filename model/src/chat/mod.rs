//! The model's own chat template, rendered as transformers renders it.

mod arguments;
mod jinja;
mod python;
mod strings;

use std::path::Path;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use minijinja::ErrorKind;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Error;
use crate::digests::{LoaderVersion, sha256_hex};
use crate::files::SmallFile;
use crate::gguf::Metadata;
use crate::tokenizer::{ControlMasker, ControlTokens, NamedTokens, SpecialTokens};

/// The switch that gives `strftime_now` another day than today, as `2025-01-31`. Templates do not see it.
pub const DATE_SWITCH: &str = "date";

/// A template is a program, and one that runs on for ever must not hold up the service. Most take 100 steps a message.
const MAX_STEPS: u64 = 2_000_000;
const MAX_STEPS_PER_MESSAGE: u64 = 20_000;
/// What a GGUF file means by the name `chatml`.
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What was said.
    pub content: String,
}

fn mask_json(masker: &mut ControlMasker<'_>, value: &Value) -> Result<Value, Error> {
    match value {
        Value::String(text) => masker.mask(text).map(Value::from),
        Value::Array(items) => items.iter().map(|item| mask_json(masker, item)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| Ok((masker.mask(name)?, mask_json(masker, value)?))).collect()
        }
        other => Ok(other.clone()),
    }
}

/// Whether the template needs something that its environment lacks, so that no other messages would help.
fn is_unsupported(error: &minijinja::Error) -> bool {
    match error.kind() {
        ErrorKind::UndefinedError => false,
        // MiniJinja cannot format a string with `%`.
        ErrorKind::InvalidOperation => {
            error.detail().is_some_and(|detail| detail.contains("% operator on unsupported types string"))
        }
        _ => true,
    }
}

/// What a rendered conversation ends with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RenderUntil {
    LastTurn,
    /// The start of the assistant's answer.
    GenerationPrompt,
}

pub(crate) struct ChatTemplate {
    source: String,
    named_tokens: NamedTokens,
    loader: LoaderVersion,
}

impl ChatTemplate {
    /// From `chat_template.jinja`, or else from `settings`, which is `tokenizer_config.json`.
    pub(crate) fn read(
        folder: &Path,
        settings: &Value,
        named_tokens: &NamedTokens,
        loader: LoaderVersion,
    ) -> Result<Option<Self>, Error> {
        let inline = match &settings["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
            }
            Value::Object(named) => named.get("default"),
            single => Some(single),
        };
        let source = match SmallFile::read_optional(folder, "chat_template.jinja")? {
            Some(file) => Some(file.text()?.replace("\r\n", "\n")),
            None => inline.and_then(Value::as_str).map(String::from),
        };
        Ok(source.map(|source| Self { source, named_tokens: named_tokens.clone(), loader }))
    }

    pub(crate) fn from_gguf(metadata: &Metadata, named_tokens: NamedTokens) -> Result<Option<Self>, Error> {
        let source = match metadata.text("tokenizer.chat_template")? {
            None | Some("") => return Ok(None),
            Some(source) if source.contains("{{") || source.contains("{%") => source,
            // llama.cpp also takes the name of one of its own templates. As Jinja, that would drop every message.
            Some("chatml") => CHATML,
            Some(name) => {
                return Err(Error::Unsupported(format!(
                    "the model's chat template is only the name \"{:.40}\", and of such names only chatml is known; \
                     use a file that holds the template itself",
                    name.escape_debug().to_string()
                )));
            }
        };
        Ok(Some(Self { source: source.into(), named_tokens, loader: LoaderVersion::Current }))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(self.source.as_bytes())
    }

    pub(crate) fn text(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<String, Error> {
        self.prompt(messages, switches, self.date(switches)?)
    }

    /// The ids of [`Self::text`], in which no message or switch can spell a control token.
    pub(crate) fn encode(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        control_tokens: &ControlTokens,
        messages: &[Message],
        switches: &Map<String, Value>,
    ) -> Result<Vec<u32>, Error> {
        let date = self.date(switches)?;
        let plain = self.prompt(messages, switches, date)?;
        let mut masker = ControlMasker::new(tokenizer, control_tokens, &plain);
        let mut masked_messages = Vec::new();
        for Message { role, content } in messages {
            masked_messages.push(Message { role, content: masker.mask(content)? });
        }
        let mut masked_switches = Map::new();
        for (name, value) in switches {
            masked_switches.insert(name.clone(), mask_json(&mut masker, value)?);
        }
        let masked = if masker.is_empty() { &plain } else { &self.prompt(&masked_messages, &masked_switches, date)? };
        masker.encode(&plain, masked, SpecialTokens::Omit)
    }

    /// The frames of all kinds of turn. This refuses a template that needs something that its
    /// environment lacks, but not one that wants other messages or a switch.
    pub(crate) fn sample_turns(&self) -> Result<String, Error> {
        let messages = ["system", "user", "assistant", "user"].map(|role| Message { role, content: "a".into() });
        let date = self.date(&Map::new())?;
        let mut turns = String::new();
        // What only opens an answer, such as `<think>`, is no frame: answers hold it as text.
        let samples = [
            (&messages[..], RenderUntil::LastTurn),
            (&messages[1..], RenderUntil::LastTurn),
            (&messages[1..2], RenderUntil::GenerationPrompt),
        ];
        for (messages, ending) in samples {
            match self.render(messages, &Map::new(), ending, date) {
                Ok(text) if ending == RenderUntil::LastTurn => turns += &text,
                Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                    return Err(Error::Unsupported(format!(
                        "the model's chat template runs for over {MAX_STEPS} steps"
                    )));
                }
                Err(error) if is_unsupported(&error) => {
                    return Err(Error::Unsupported(format!("the model's chat template cannot be rendered: {error}")));
                }
                _ => {}
            }
        }
        Ok(turns)
    }

    /// The first release gave templates no date.
    fn date(&self, switches: &Map<String, Value>) -> Result<Option<Date>, Error> {
        if self.loader == LoaderVersion::FirstRelease {
            return Ok(None);
        }
        let Some(given) = switches.get(DATE_SWITCH) else {
            return Ok(Some(Offset::UTC.to_datetime(Timestamp::now()).date()));
        };
        let date = given.as_str().and_then(|text| Date::strptime("%Y-%m-%d", text).ok());
        date.map(Some).ok_or(Error::Date)
    }

    fn prompt(&self, messages: &[Message], switches: &Map<String, Value>, date: Option<Date>) -> Result<String, Error> {
        let rendered = self.render(messages, switches, RenderUntil::GenerationPrompt, date);
        rendered.map_err(|error| Error::Text(format!("the model's chat template refused the messages: {error}")))
    }

    fn render(
        &self,
        messages: &[Message],
        switches: &Map<String, Value>,
        ending: RenderUntil,
        date: Option<Date>,
    ) -> Result<String, minijinja::Error> {
        use minijinja::Value as Variable;
        let switches = switches.iter().filter(|(name, _)| *name != DATE_SWITCH);
        // Of two variables with one name, the later counts.
        let mut variables = vec![("documents", Variable::from(()))];
        variables.extend(switches.map(|(name, value)| (&**name, Variable::from_serialize(value))));
        variables.extend(self.named_tokens.iter().map(|(name, text)| (&**name, Variable::from(&**text))));
        variables.extend([
            ("messages", Variable::from_serialize(messages)),
            ("add_generation_prompt", (ending == RenderUntil::GenerationPrompt).into()),
            ("tools", ().into()),
        ]);
        jinja::render(
            &self.source,
            variables.into_iter().collect(),
            date,
            MAX_STEPS + MAX_STEPS_PER_MESSAGE * messages.len() as u64,
        )
    }
}
