//! One choice of a completion, written whole or a token at a time.

use std::collections::BTreeMap;

use joulemux_generation::{Detokenizer, Vocabulary};
use joulemux_protocol::{ChatRole, FinishReason, Logprob, TokenEvent, Transcript};

use super::response::{ChatLogprob, Choice, ChoiceContent, ChoiceLogprobs, TokenLogprob};
use super::translate::{Endpoint, ResponseFormat};

/// Remembers how much of its choice has been written.
pub(super) struct ChoiceWriter {
    index: usize,
    format: ResponseFormat,
    vocabulary: Option<Vocabulary>,
    tokens_written: usize,
    bytes_written: usize,
    /// Counts characters for `text_offset`, which stop strings do not hold back.
    detokenizer: Detokenizer,
    characters: usize,
}

/// A token as `logprobs` lists it. The first of a prompt has no log-probability.
struct ScoredToken<'a> {
    token: u32,
    logprob: Option<&'a Logprob>,
    text_offset: usize,
}

impl ChoiceWriter {
    pub(super) fn new(index: usize, format: ResponseFormat, vocabulary: Option<Vocabulary>) -> Self {
        Self {
            index,
            format,
            vocabulary,
            tokens_written: 0,
            bytes_written: 0,
            detokenizer: Detokenizer::default(),
            characters: 0,
        }
    }

    pub(super) fn token(&mut self, event: TokenEvent) -> Choice {
        self.tokens_written += 1;
        self.bytes_written += event.text.len();
        let text_offset = self.advance(event.token);
        self.write(
            event.text,
            &[ScoredToken { token: event.token, logprob: event.logprob.as_ref(), text_offset }],
            None,
        )
    }

    /// All that has not been written yet. `prompt_text` is the prompt as it was sent, if an echo gives that back.
    pub(super) fn end(&mut self, transcript: &Transcript, prompt_text: Option<&str>) -> Choice {
        let output = &transcript.output;
        let (mut text, mut offsets) =
            if self.format.echo { self.echo(&transcript.prompt, prompt_text) } else { Default::default() };
        text += output.text.get(self.bytes_written..).unwrap_or_default();
        for &token in output.tokens.iter().skip(self.tokens_written) {
            offsets.push(self.advance(token));
        }

        // Log-probabilities belong to the last tokens, so the lists are matched from their ends.
        let tokens = transcript.prompt.iter().chain(&output.tokens).rev();
        let mut logprobs = output.logprobs.iter().rev();
        let mut scored = Vec::new();
        for (&token, text_offset) in tokens.zip(offsets.into_iter().rev()) {
            scored.push(ScoredToken { token, logprob: logprobs.next(), text_offset });
        }
        scored.reverse();
        self.write(text, &scored, Some(output.finish_reason))
    }

    fn vocabulary(&self) -> &Vocabulary {
        self.vocabulary.as_ref().expect("a response that shows tokens has one")
    }

    /// Where the token starts in the text, in characters.
    fn advance(&mut self, token: u32) -> usize {
        let start = self.characters;
        if self.format.logprobs {
            let spelling = self.vocabulary().spelling(token);
            self.characters += self.detokenizer.push(&spelling, false).chars().count();
        }
        start
    }

    /// The prompt's text, and where each of its tokens starts.
    fn echo(&mut self, prompt: &[u32], prompt_text: Option<&str>) -> (String, Vec<usize>) {
        let text = prompt_text.map_or_else(|| self.vocabulary().text(prompt), String::from);
        let offsets = match prompt_text {
            Some(text) => self.locate(text, prompt),
            None => prompt.iter().map(|&token| self.advance(token)).collect(),
        };
        self.detokenizer = Detokenizer::default();
        self.characters = text.chars().count();
        (text, offsets)
    }

    /// The tokenizer may have added a start token and a space to `text`, and read special tokens in it.
    fn locate(&self, text: &str, tokens: &[u32]) -> Vec<usize> {
        let mut rest = text.as_bytes();
        let mut characters = 0;
        let mut offsets = Vec::new();
        for &token in tokens {
            let label = self.vocabulary().label(token);
            let found = [&label[..], label.trim_ascii_start()].into_iter().find(|label| rest.starts_with(label));
            let is_inside_a_character = rest.first().is_some_and(|&byte| continues_a_character(byte));
            offsets.push(characters - usize::from(is_inside_a_character));
            let found = found.unwrap_or_default();
            characters += found.iter().filter(|&&byte| !continues_a_character(byte)).count();
            rest = &rest[found.len()..];
        }
        offsets
    }

    fn write(&self, text: String, tokens: &[ScoredToken<'_>], finish_reason: Option<FinishReason>) -> Choice {
        let content = match self.format.endpoint {
            Endpoint::Text => ChoiceContent::Text(text),
            Endpoint::Chat if !self.format.stream => {
                ChoiceContent::Message { role: ChatRole::Assistant, content: text, refusal: None }
            }
            Endpoint::Chat if text.is_empty() && finish_reason.is_some() => {
                ChoiceContent::Delta { role: None, content: None }
            }
            Endpoint::Chat => ChoiceContent::Delta { role: None, content: Some(text) },
        };
        Choice { index: self.index, content, logprobs: self.logprobs(tokens), finish_reason, usage: None }
    }

    fn logprobs(&self, tokens: &[ScoredToken<'_>]) -> Option<ChoiceLogprobs> {
        if !self.format.logprobs || (self.format.stream && tokens.is_empty()) {
            return None;
        }
        Some(match self.format.endpoint {
            Endpoint::Chat => ChoiceLogprobs::Chat {
                content: tokens.iter().filter_map(|scored| self.chat_logprob(scored)).collect(),
                refusal: None,
            },
            Endpoint::Text => ChoiceLogprobs::Text {
                tokens: tokens.iter().map(|scored| self.name(scored.token)).collect(),
                token_logprobs: tokens.iter().map(|scored| Some(nats(scored.logprob?.logprob_q16))).collect(),
                top_logprobs: tokens.iter().map(|scored| self.likeliest_by_name(scored)).collect(),
                text_offset: tokens.iter().map(|scored| scored.text_offset).collect(),
            },
        })
    }

    fn chat_logprob(&self, scored: &ScoredToken<'_>) -> Option<ChatLogprob> {
        let logprob = scored.logprob?;
        Some(ChatLogprob {
            chosen: self.token_logprob(scored.token, logprob.logprob_q16),
            top_logprobs: logprob.top.iter().map(|&(token, q16)| self.token_logprob(token, q16)).collect(),
        })
    }

    fn token_logprob(&self, token: u32, logprob_q16: i64) -> TokenLogprob {
        let spelling = self.vocabulary().spelling(token);
        let bytes = if spelling.is_empty() { None } else { Some(spelling) };
        TokenLogprob { token: self.name(token), logprob: nats(logprob_q16), bytes }
    }

    /// The token that came is always listed. Where two ids read alike, the likelier is kept.
    fn likeliest_by_name(&self, scored: &ScoredToken<'_>) -> Option<BTreeMap<String, f64>> {
        let logprob = scored.logprob?;
        let mut by_name = BTreeMap::from([(self.name(scored.token), nats(logprob.logprob_q16))]);
        for &(token, logprob_q16) in logprob.top.iter().rev() {
            by_name.insert(self.name(token), nats(logprob_q16));
        }
        Some(by_name)
    }

    /// Part of a character is written as OpenAI writes it: `bytes:\xe2\x80`.
    fn name(&self, token: u32) -> String {
        String::from_utf8(self.vocabulary().label(token))
            .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
    }
}

fn continues_a_character(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

fn nats(q16: i64) -> f64 {
    q16 as f64 / 65536.0
}
