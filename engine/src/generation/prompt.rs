//! The forms of a prompt, and their token ids.

use joulemux_model::{Message, Model};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::JobError;

/// No tokenizer makes one token of more text than this, so a longer prompt is refused unread.
const MOST_BYTES_PER_TOKEN: usize = 256;
/// No template spends less on the frame of a message, so that empty ones count too.
const LEAST_BYTES_PER_MESSAGE: usize = MOST_BYTES_PER_TOKEN;
const USUAL_BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Debug)]
pub(crate) enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat { messages: Vec<Message>, switches: Map<String, Value> },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of token ids")]
pub(crate) enum PromptJson {
    Text(String),
    Tokens(Vec<u32>),
}

/// A message as OpenAI's clients write it. They send an earlier answer back with all its fields.
#[derive(Deserialize)]
pub(crate) struct MessageJson {
    role: String,
    #[serde(default)]
    content: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Prompt {
    /// From the fields of a job that have these names.
    pub(crate) fn new(
        prompt: Option<PromptJson>,
        messages: Option<Vec<MessageJson>>,
        chat: Option<bool>,
        chat_template_kwargs: Option<Map<String, Value>>,
    ) -> Result<Self, JobError> {
        let refuse = |detail| Err(JobError::invalid(detail));
        let messages = match (prompt, messages, chat) {
            (None, None, _) => return refuse("prompt is missing; give it, or messages"),
            (Some(_), Some(_), _) => return refuse("prompt and messages are both set; use one"),
            (None, Some(_), Some(false)) => return refuse("chat is false, so give a prompt, not messages"),
            (None, Some(list), _) if list.is_empty() => return refuse("messages is empty; give at least one"),
            (None, Some(list), _) => list.into_iter().enumerate().map(MessageJson::check).collect::<Result<_, _>>()?,
            (Some(PromptJson::Text(content)), None, Some(true)) => vec![Message { role: "user", content }],
            (Some(_), None, Some(true)) => return refuse("chat is true, so prompt must be a text, not token ids"),
            (Some(_), None, _) if chat_template_kwargs.is_some() => {
                return refuse("chat_template_kwargs is set, but the prompt is not a chat; leave it out");
            }
            (Some(PromptJson::Text(text)), None, _) => return Ok(Self::Text(text)),
            (Some(PromptJson::Tokens(tokens)), None, _) => return Ok(Self::Tokens(tokens)),
        };
        Ok(Self::Chat { messages, switches: chat_template_kwargs.unwrap_or_default() })
    }

    /// For a node without the model's tokenizer, to price the job by.
    pub(crate) fn guess_tokens(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Text(text) => text.len() / USUAL_BYTES_PER_TOKEN,
            Self::Chat { messages, .. } => messages.iter().map(|said| said.content.len() / USUAL_BYTES_PER_TOKEN).sum(),
        }
    }

    /// One or more ids of the model's vocabulary.
    pub(crate) fn tokens(&self, model: &Model, warnings: &mut Vec<String>) -> Result<Vec<u32>, JobError> {
        let context = model.plan().shape().context;
        let bytes = match self {
            Self::Tokens(_) => 0,
            Self::Text(text) => text.len(),
            Self::Chat { messages, switches } => {
                let said = messages.iter().map(|message| message.content.len().max(LEAST_BYTES_PER_MESSAGE));
                said.chain(switches.values().map(|value| value.to_string().len())).sum()
            }
        };
        if bytes > context * MOST_BYTES_PER_TOKEN {
            return Err(too_long(&format!("over {context} tokens"), context));
        }
        let tokens = match self {
            Self::Tokens(tokens) => tokens.clone(),
            Self::Text(text) => model.encode(text)?,
            Self::Chat { messages, switches } => match model.encode_chat(messages, switches)? {
                Some(tokens) => tokens,
                None => model.encode(&untemplated(messages, warnings))?,
            },
        };
        if tokens.is_empty() {
            return Err(JobError::invalid("prompt is empty; give at least one token"));
        }
        check_ids("prompt", &tokens, model).map(|()| tokens)
    }
}

impl MessageJson {
    fn check((index, Self { role, content, others }): (usize, Self)) -> Result<Message, JobError> {
        let refuse = |detail: String| JobError::invalid(format!("messages[{index}].{detail}"));
        let role = match &*role {
            "system" | "developer" => "system",
            "user" => "user",
            "assistant" => "assistant",
            _ => return Err(refuse(format!("role is {role:.40?}; use system, developer, user or assistant"))),
        };
        // Templates show no participant's name, and some clients label every message with a type.
        let matters = |(field, value): &(&String, &Value)| {
            let is_label = *field == "type" && matches!(value.as_str(), Some("text" | "message"));
            *field != "name" && !is_label && !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty())
        };
        if let Some((field, _)) = others.iter().find(matters) {
            return Err(refuse(format!("{field:.40} is not supported; leave it out")));
        }
        let text_of = |(part_index, part): (usize, &Value)| match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => Ok(text.to_owned()),
            (kind, _) => Err(refuse(format!(
                "content[{part_index}] has the type {:.40}; use {{\"type\": \"text\", \"text\": ...}}",
                kind.unwrap_or("of no part")
            ))),
        };
        let content = match content {
            Value::String(text) => text,
            Value::Null if role == "assistant" => String::new(),
            Value::Array(parts) => parts.iter().enumerate().map(text_of).collect::<Result<_, _>>()?,
            _ => return Err(refuse("content is not a text; use one, or a list of text parts".into())),
        };
        Ok(Message { role, content })
    }
}

fn untemplated(messages: &[Message], warnings: &mut Vec<String>) -> String {
    if let [Message { role: "user", content }] = messages {
        warnings.push("the model has no chat template, so the prompt was used as it is".into());
        return content.clone();
    }
    warnings.push("the model has no chat template, so each message was written as `role: content`".into());
    let lines = messages.iter().map(|Message { role, content }| format!("{role}: {content}\n"));
    lines.chain(["assistant:".into()]).collect()
}

pub(super) fn check_ids(field: &str, tokens: &[u32], model: &Model) -> Result<(), JobError> {
    let vocabulary = model.plan().shape().vocabulary;
    match tokens.iter().enumerate().find(|&(_, &id)| id as usize >= vocabulary) {
        Some((index, id)) => {
            Err(JobError::invalid(format!("{field}[{index}] is {id}; the model's ids are below {vocabulary}")))
        }
        None => Ok(()),
    }
}

pub(super) fn too_long(size: &str, context: usize) -> JobError {
    let detail = format!("prompt has {size}, but the model's context holds {context} tokens in all; ask for less");
    JobError::new("context_length_exceeded", detail)
}
