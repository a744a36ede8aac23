//! The forms of a prompt, and their token ids.

use joulemux_model::{DATE_SWITCH, Message, Model};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::JobError;

/// No tokenizer makes one token of more text than this, so a longer prompt is refused unread.
const MAX_BYTES_PER_TOKEN: usize = 256;
/// No template spends less on the frame of a message, so that empty ones count too.
const MIN_BYTES_PER_MESSAGE: usize = MAX_BYTES_PER_TOKEN;
const USUAL_BYTES_PER_TOKEN: usize = 4;
/// Fields of a message that the template is not given: labels, and what clients add to an earlier answer.
const IGNORED_FIELDS: [&str; 9] = [
    "name",
    "id",
    "cache_control",
    "annotations",
    "parsed",
    "provider_specific_fields",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
];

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

    /// Gives a chat's template this date, such as `2025-01-31`, unless it has one.
    pub(crate) fn set_date_if_absent(&mut self, date: &str) {
        if let Self::Chat { switches, .. } = self
            && switches.get(DATE_SWITCH).is_none_or(Value::is_null)
        {
            switches.insert(DATE_SWITCH.into(), date.into());
        }
    }

    pub(super) fn date(&self) -> Option<&str> {
        let Self::Chat { switches, .. } = self else { return None };
        switches.get(DATE_SWITCH)?.as_str()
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
                let said = messages.iter().map(|message| message.content.len().max(MIN_BYTES_PER_MESSAGE));
                said.chain(switches.values().map(|value| value.to_string().len())).sum()
            }
        };
        if bytes > context * MAX_BYTES_PER_TOKEN {
            return Err(too_long(None, context));
        }
        let tokens = match self {
            Self::Tokens(tokens) => tokens.clone(),
            Self::Text(text) => model.encode(text)?,
            Self::Chat { messages, switches } => match model.encode_chat(messages, switches)? {
                Some(tokens) => tokens,
                None => model.encode_text(&untemplated(messages, warnings))?,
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
        // Some clients label every message with a type.
        let matters = |(field, value): &(&String, &Value)| {
            let is_label = *field == "type" && matches!(value.as_str(), Some("text" | "message"));
            let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            !IGNORED_FIELDS.contains(&field.as_str()) && !is_label && !is_empty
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

/// In OpenAI's words, by which its clients know to shorten a conversation. `counts` are the tokens of the
/// prompt and of the completion, if the prompt was read.
pub(super) fn too_long(counts: Option<(usize, usize)>, context: usize) -> JobError {
    let requested = match counts {
        Some((prompt, completion)) => {
            format!("{} tokens ({prompt} in the prompt, {completion} in the completion)", prompt + completion)
        }
        None => "more than that in the prompt alone".into(),
    };
    let detail = format!(
        "This model's maximum context length is {context} tokens. However, you requested {requested}. \
         Shorten the prompt, or lower max_tokens."
    );
    JobError::new("context_length_exceeded", detail)
}
