//! The model's own chat template, rendered as transformers renders it.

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

use crate::files::SmallFile;
use crate::model::{Reading, sha256_hex};
use crate::tokenizer::{Masks, NamedTokens, Tokenizer};
use crate::{Error, Model};

/// The switch that gives `strftime_now` another day than today, as `2025-01-31`. Templates do not see it.
pub const DATE_SWITCH: &str = "date";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What was said.
    pub content: String,
}

impl Model {
    /// A conversation in the chat template, ready for the assistant's answer, or `None` if the model has
    /// no template. `switches` are the template's own, such as `enable_thinking`.
    pub fn render_chat(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<Option<String>, Error> {
        let render = |template: &ChatTemplate| template.prompt(messages, switches, template.date(switches)?);
        self.chat_template.as_ref().map(render).transpose()
    }

    /// The ids of [`Self::render_chat`]. Only the template can frame a turn: where a message or a switch
    /// spells a special token, that stays text.
    pub fn encode_chat(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<Option<Vec<u32>>, Error> {
        let (Some(template), Tokenizer::Trained(tokenizer)) = (&self.chat_template, &self.tokenizer) else {
            return Ok(None);
        };
        let date = template.date(switches)?;
        let plain = template.prompt(messages, switches, date)?;
        let mut masks = Masks::new(tokenizer, &self.control_tokens, &plain);
        let mask_message =
            |message: &Message| Ok(Message { role: message.role, content: masks.mask(&message.content)? });
        let messages: Vec<Message> = messages.iter().map(mask_message).collect::<Result<_, Error>>()?;
        let mask_switch = |(name, value): (&String, _)| Ok((name.clone(), mask_json(&mut masks, value)?));
        let switches = switches.iter().map(mask_switch).collect::<Result<_, Error>>()?;
        let masked = (!masks.is_empty()).then(|| template.prompt(&messages, &switches, date)).transpose()?;
        masks.encode(&plain, masked.as_ref().unwrap_or(&plain), false).map(Some)
    }
}

fn mask_json(masks: &mut Masks<'_>, value: &Value) -> Result<Value, Error> {
    match value {
        Value::String(text) => masks.mask(text).map(Value::from),
        Value::Array(items) => items.iter().map(|item| mask_json(masks, item)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| Ok((masks.mask(name)?, mask_json(masks, value)?))).collect()
        }
        other => Ok(other.clone()),
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    named_tokens: NamedTokens,
    reading: Reading,
}

impl ChatTemplate {
    /// From `chat_template.jinja`, or else from `settings`, which is `tokenizer_config.json`.
    pub(crate) fn read(
        folder: &Path,
        settings: &Value,
        named_tokens: &NamedTokens,
        reading: Reading,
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
        Ok(source.map(|source| Self { source, named_tokens: named_tokens.clone(), reading }))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(self.source.as_bytes())
    }

    /// The frames of all kinds of turn. This refuses a template that needs something that its
    /// environment lacks, but not one that wants other messages or a switch.
    pub(crate) fn sample_turns(&self) -> Result<String, Error> {
        let messages = ["system", "user", "assistant", "user"].map(|role| Message { role, content: "a".into() });
        let date = self.date(&Map::new())?;
        let mut turns = String::new();
        // What only opens an answer, such as `<think>`, is no frame: answers hold it as text.
        for (messages, opens_answer) in [(&messages[..], false), (&messages[1..], false), (&messages[1..2], true)] {
            match self.render(messages, &Map::new(), opens_answer, date) {
                Ok(text) if !opens_answer => turns += &text,
                Err(error) if !matches!(error.kind(), ErrorKind::InvalidOperation | ErrorKind::UndefinedError) => {
                    return Err(Error::Unsupported(format!("the model's chat template cannot be rendered: {error}")));
                }
                _ => {}
            }
        }
        Ok(turns)
    }

    /// The first release gave templates no date.
    fn date(&self, switches: &Map<String, Value>) -> Result<Option<Date>, Error> {
        if self.reading == Reading::FirstRelease {
            return Ok(None);
        }
        let Some(given) = switches.get(DATE_SWITCH) else {
            return Ok(Some(Offset::UTC.to_datetime(Timestamp::now()).date()));
        };
        let date = given.as_str().and_then(|text| Date::strptime("%Y-%m-%d", text).ok());
        let detail = format!("chat_template_kwargs.{DATE_SWITCH} is no date; write it as \"2025-01-31\"");
        date.map(Some).ok_or(Error::Text(detail))
    }

    fn prompt(&self, messages: &[Message], switches: &Map<String, Value>, date: Option<Date>) -> Result<String, Error> {
        let rendered = self.render(messages, switches, true, date);
        rendered.map_err(|error| Error::Text(format!("the model's chat template refused the messages: {error}")))
    }

    fn render(
        &self,
        messages: &[Message],
        switches: &Map<String, Value>,
        add_generation_prompt: bool,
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
            ("add_generation_prompt", add_generation_prompt.into()),
            ("tools", ().into()),
        ]);
        jinja::render(&self.source, variables.into_iter().collect(), date)
    }
}
