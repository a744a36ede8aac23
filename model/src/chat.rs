//! The model's own chat template, rendered as transformers renders it.

use std::path::Path;

use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::model::{read_optional, sha256_hex};
use crate::{Error, Model};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What was said.
    pub content: String,
}

impl Model {
    /// The ids of a conversation in the chat template, ready for the assistant's answer, or `None` if
    /// the model has no template. `switches` are the template's own, such as `enable_thinking`.
    pub fn encode_chat(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<Option<Vec<u32>>, Error> {
        let Some(template) = &self.chat_template else { return Ok(None) };
        self.tokenizer.encode(&template.render(messages, switches)?, false).map(Some)
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// From `chat_template.jinja`, or else from `tokenizer_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join("tokenizer_config.json");
        let settings = match read_optional(&path)? {
            Some(text) => serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| Error::malformed(&path, error))?,
            None => Value::Null,
        };
        let token =
            |name: &str| Some((name.into(), settings[name].as_str().or(settings[name]["content"].as_str())?.into()));
        let special_tokens =
            ["bos_token", "eos_token", "pad_token", "unk_token"].into_iter().filter_map(token).collect();
        let inline = match &settings["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
            }
            single => Some(single),
        };
        let source = read_optional(&folder.join("chat_template.jinja"))?;
        let source = source.or_else(|| inline?.as_str().map(String::from));
        Ok(source.map(|source| Self { source, special_tokens }))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(self.source.as_bytes())
    }

    /// There is no `strftime_now`, so that a conversation has the same tokens on every day.
    fn render(&self, messages: &[Message], switches: &Map<String, Value>) -> Result<String, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let mut variables = switches.clone();
        variables.extend(self.special_tokens.clone());
        let fixed = [("messages", json!(messages)), ("add_generation_prompt", json!(true)), ("tools", Value::Null)];
        variables.extend(fixed.map(|(name, value)| (name.into(), value)));
        // Jinja reads every kind of line end as `\n`.
        let source = without_generation_tags(&self.source.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        let rendered = environment.render_str(&source, variables);
        rendered.map_err(|error| Error::Text(format!("the model's chat template refused the messages: {error}")))
    }
}

/// `{% generation %}` only marks the assistant's part for training. It becomes a block that always
/// renders, so that the white space around it is treated alike.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |rest: &str| {
        let tag = rest.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => rest.replacen("generation", "if true", 1),
            "endgeneration" => rest.replacen("endgeneration", "endif", 1),
            _ => rest.into(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
