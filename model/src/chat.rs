//! The model's own chat template, rendered as transformers renders it.

use std::path::Path;

use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use crate::Error;
use crate::model::{read_optional, sha256_hex};

pub(crate) struct ChatTemplate {
    source: String,
    start_token: String,
    end_token: String,
}

impl ChatTemplate {
    /// From `chat_template.jinja`, or else from `tokenizer_config.json`.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join("tokenizer_config.json");
        let settings = match read_optional(&path)? {
            Some(text) => serde_json::from_str(&text).map_err(|error| Error::malformed(&path, error))?,
            None => Value::Null,
        };
        let token = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or("").into();
        let source = read_optional(&folder.join("chat_template.jinja"))?;
        let source = source.or_else(|| settings["chat_template"].as_str().map(String::from));
        Ok(source.map(|source| Self { source, start_token: token("bos_token"), end_token: token("eos_token") }))
    }

    pub(crate) fn digest(&self) -> String {
        sha256_hex(self.source.as_bytes())
    }

    /// One message from the user, ready for the assistant's answer.
    pub(crate) fn render(&self, message: &str) -> Result<String, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let variables = context! {
            messages => [context! { role => "user", content => message }],
            add_generation_prompt => true,
            bos_token => self.start_token,
            eos_token => self.end_token,
        };
        let rendered = environment.render_str(&self.source, variables);
        rendered.map_err(|error| Error::Text(format!("the model's chat template failed: {error}")))
    }
}
