//! The forms of a prompt.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::JobError;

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

/// What a generation starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    /// A text to go on from.
    Text(String),
    /// The same, as token ids.
    Tokens(Vec<u32>),
    /// A conversation to answer.
    Chat {
        /// One or more.
        messages: Vec<ChatMessage>,
        /// More variables for the chat template.
        variables: Map<String, Value>,
    },
}

/// One turn of a conversation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChatMessage {
    /// Who speaks.
    pub role: ChatRole,
    /// What is said.
    pub content: String,
}

/// Who speaks in a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "named as in chat templates")]
pub enum ChatRole {
    System,
    User,
    Assistant,
}

impl ChatRole {
    /// The name that a chat template knows.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
        }
    }
}

/// A text, or a list of token ids.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text, or a list of token ids")]
pub enum PromptJson {
    /// It is tokenized as it stands.
    Text(String),
    /// Ids of the model's vocabulary.
    Tokens(Vec<u32>),
}

/// A message as OpenAI's clients write it. They may send an earlier answer back with all its fields.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MessageJson {
    /// `system`, `developer`, `user` or `assistant`.
    pub role: String,
    /// A text, or a list of `{"type": "text", "text": ...}`.
    #[serde(default)]
    pub content: Value,
    /// Labels are ignored, and anything else that has a value is refused.
    #[serde(flatten)]
    #[schema(ignore)]
    pub others: Map<String, Value>,
}

impl Prompt {
    /// From the fields of a job that have these names.
    pub(super) fn from_fields(
        prompt: Option<PromptJson>,
        messages: Option<Vec<MessageJson>>,
        chat: Option<bool>,
        chat_template_kwargs: Option<Map<String, Value>>,
    ) -> Result<Self, JobError> {
        let refuse = |field, fault| Err(JobError::invalid_field(field, fault));
        let messages = match (prompt, messages, chat) {
            (None, None, _) => return refuse("prompt", "is missing; give it, or messages"),
            (Some(_), Some(_), _) => return Err(JobError::invalid("prompt and messages are both set; use one")),
            (None, Some(_), Some(false)) => return refuse("chat", "is false, so give a prompt, not messages"),
            (None, Some(list), _) if list.is_empty() => return refuse("messages", "is empty; give at least one"),
            (None, Some(list), _) => {
                list.into_iter().enumerate().map(|(index, message)| message.check(index)).collect::<Result<_, _>>()?
            }
            (Some(PromptJson::Text(content)), None, Some(true)) => vec![ChatMessage { role: ChatRole::User, content }],
            (Some(_), None, Some(true)) => return refuse("chat", "is true, so prompt must be a text, not token ids"),
            (Some(_), None, _) if chat_template_kwargs.is_some() => {
                return refuse("chat_template_kwargs", "is set, but the prompt is not a chat; leave it out");
            }
            (Some(PromptJson::Text(text)), None, _) => return Ok(Self::Text(text)),
            (Some(PromptJson::Tokens(tokens)), None, _) => return Ok(Self::Tokens(tokens)),
        };
        Ok(Self::Chat { messages, variables: chat_template_kwargs.unwrap_or_default() })
    }
}

impl MessageJson {
    fn check(self, index: usize) -> Result<ChatMessage, JobError> {
        let refuse = |field: &str, fault: &str| JobError::invalid_field(&format!("messages[{index}].{field}"), fault);
        let role = match &*self.role {
            "system" | "developer" => ChatRole::System,
            "user" => ChatRole::User,
            "assistant" => ChatRole::Assistant,
            other => return Err(refuse("role", &format!("is {other:.40?}; use system, developer, user or assistant"))),
        };
        if let Some((field, _)) = self.others.iter().find(|(field, value)| !is_ignored(field, value)) {
            return Err(refuse(&format!("{field:.40}"), "is not supported; leave it out"));
        }
        let content = match self.content {
            Value::String(text) => text,
            Value::Null if role == ChatRole::Assistant => String::new(),
            Value::Array(parts) => {
                let mut joined = String::new();
                for (part_index, part) in parts.iter().enumerate() {
                    joined += text_of(part).map_err(|fault| refuse(&format!("content[{part_index}]"), &fault))?;
                }
                joined
            }
            _ => return Err(refuse("content", "is not a text; use one, or a list of text parts")),
        };
        Ok(ChatMessage { role, content })
    }
}

fn is_ignored(field: &str, value: &Value) -> bool {
    // Some clients label every message with a type.
    let is_label = field == "type" && matches!(value.as_str(), Some("text" | "message"));
    let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    IGNORED_FIELDS.contains(&field) || is_label || is_empty
}

fn text_of(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (kind, _) => {
            let kind = kind.unwrap_or("of no part");
            Err(format!("has the type {kind:.40}; use {{\"type\": \"text\", \"text\": ...}}"))
        }
    }
}
