//! The token ids of a prompt.

use joulemux_model::{DATE_SWITCH, Message, Model};
use joulemux_protocol::{ChatMessage, ChatRole, ErrorCode, JobError, Prompt};
use serde_json::{Map, Value};

/// No tokenizer makes one token of more text than this, so a longer prompt is refused unread.
const MAX_BYTES_PER_TOKEN: usize = 256;
/// No template spends less on the frame of a message, so that empty ones count too.
const MIN_BYTES_PER_MESSAGE: usize = MAX_BYTES_PER_TOKEN;
const USUAL_BYTES_PER_TOKEN: usize = 4;

/// Gives a chat's template this date, such as `2025-01-31`, unless it has one.
pub fn set_date_if_absent(prompt: &mut Prompt, date: &str) {
    if let Prompt::Chat { variables, .. } = prompt
        && variables.get(DATE_SWITCH).is_none_or(Value::is_null)
    {
        variables.insert(DATE_SWITCH.into(), date.into());
    }
}

pub(crate) fn date(prompt: &Prompt) -> Option<&str> {
    let Prompt::Chat { variables, .. } = prompt else { return None };
    variables.get(DATE_SWITCH)?.as_str()
}

/// For a machine without the model's tokenizer, to price the job by.
pub fn guess_token_count(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Tokens(tokens) => tokens.len(),
        Prompt::Text(text) => text.len() / USUAL_BYTES_PER_TOKEN,
        Prompt::Chat { messages, .. } => messages.iter().map(|turn| turn.content.len() / USUAL_BYTES_PER_TOKEN).sum(),
    }
}

/// One or more ids of the model's vocabulary.
pub(crate) fn tokenize(prompt: &Prompt, model: &Model, warnings: &mut Vec<String>) -> Result<Vec<u32>, JobError> {
    let context = model.plan().shape().context;
    if text_bytes(prompt) > context * MAX_BYTES_PER_TOKEN {
        return Err(too_long("more than that in the prompt alone", context));
    }
    let tokens = match prompt {
        Prompt::Tokens(tokens) => Ok(tokens.clone()),
        Prompt::Text(text) => model.encode(text),
        Prompt::Chat { messages, variables } => encode_chat(messages, variables, model, warnings),
    };
    let tokens = tokens.map_err(|error| match error {
        joulemux_model::Error::Date => JobError::invalid(error.to_string()).with_param("chat_template_kwargs.date"),
        _ => JobError::invalid(error.to_string()),
    })?;
    if tokens.is_empty() {
        return Err(JobError::invalid_field("prompt", "is empty; give at least one token"));
    }
    check_ids("prompt", &tokens, model)?;
    Ok(tokens)
}

fn text_bytes(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Tokens(_) => 0,
        Prompt::Text(text) => text.len(),
        Prompt::Chat { messages, variables } => {
            let turns = messages.iter().map(|turn| turn.content.len().max(MIN_BYTES_PER_MESSAGE));
            turns.chain(variables.values().map(|value| value.to_string().len())).sum()
        }
    }
}

fn encode_chat(
    messages: &[ChatMessage],
    variables: &Map<String, Value>,
    model: &Model,
    warnings: &mut Vec<String>,
) -> Result<Vec<u32>, joulemux_model::Error> {
    let turns = messages.iter().map(|turn| Message { role: turn.role.name(), content: turn.content.clone() });
    if let Some(tokens) = model.encode_chat(&turns.collect::<Vec<_>>(), variables)? {
        return Ok(tokens);
    }
    if let [ChatMessage { role: ChatRole::User, content }] = messages {
        warnings.push("the model has no chat template, so the prompt was used as it is".into());
        return model.encode_text(content);
    }
    warnings.push("the model has no chat template, so each message was written as `role: content`".into());
    let lines: String = messages.iter().map(|turn| format!("{}: {}\n", turn.role.name(), turn.content)).collect();
    model.encode_text(&format!("{lines}assistant:"))
}

pub(crate) fn check_ids(field: &str, tokens: &[u32], model: &Model) -> Result<(), JobError> {
    let vocabulary = model.plan().shape().vocabulary;
    if let Some(index) = tokens.iter().position(|&id| id as usize >= vocabulary) {
        let fault = format!("is {}; the model's ids are below {vocabulary}", tokens[index]);
        return Err(JobError::invalid_field(&format!("{field}[{index}]"), fault));
    }
    Ok(())
}

pub(crate) fn check_context(prompt_tokens: usize, completion_tokens: usize, model: &Model) -> Result<(), JobError> {
    let context = model.plan().shape().context;
    let all_tokens = prompt_tokens + completion_tokens;
    if all_tokens > context {
        let counts = format!("{prompt_tokens} in the prompt, {completion_tokens} in the completion");
        return Err(too_long(&format!("{all_tokens} tokens ({counts})"), context));
    }
    Ok(())
}

/// In OpenAI's words, by which its clients know to shorten a conversation.
fn too_long(requested: &str, context: usize) -> JobError {
    let detail = format!(
        "This model's maximum context length is {context} tokens. However, you requested {requested}. \
         Shorten the prompt, or lower max_tokens."
    );
    JobError::new(ErrorCode::ContextLengthExceeded, detail).with_param("prompt")
}
