//! One choice of a completion, written whole or a token at a time.

use joulemux_engine::{Detokenizer, Logprob, Piece, Vocabulary};
use serde_json::{Map, Value, json};

use super::request::{Api, Form};
use super::run::Job;

/// Remembers how much of its choice has been written.
pub(super) struct Choice {
    index: usize,
    form: Form,
    vocabulary: Option<Vocabulary>,
    tokens_written: usize,
    bytes_written: usize,
    /// Counts characters for `text_offset`, which stop strings do not hold back.
    detokenizer: Detokenizer,
    characters: usize,
}

/// A token as `logprobs` lists it. The first of a prompt has no log-probability.
struct Entry<'a> {
    token: u32,
    logprob: Option<&'a Logprob>,
    text_offset: usize,
}

impl Choice {
    pub(super) fn new(index: usize, form: &Form, vocabulary: Option<&Vocabulary>) -> Self {
        let (form, vocabulary) = (form.clone(), vocabulary.cloned());
        Self {
            index,
            form,
            vocabulary,
            tokens_written: 0,
            bytes_written: 0,
            detokenizer: Detokenizer::default(),
            characters: 0,
        }
    }

    pub(super) fn token(&mut self, piece: &Piece) -> Value {
        self.tokens_written += 1;
        self.bytes_written += piece.text.len();
        let entry =
            Entry { token: piece.token, logprob: piece.logprob.as_ref(), text_offset: self.advance(piece.token) };
        self.write(&piece.text, &[entry], None)
    }

    /// All that has not been written yet.
    pub(super) fn end(&mut self, job: &Job) -> Value {
        let output = &job.output;
        let (mut text, mut offsets) = if self.form.echo { self.echo(job) } else { Default::default() };
        text += output.text.get(self.bytes_written..).unwrap_or_default();
        let generated = output.tokens.get(self.tokens_written..).unwrap_or_default();
        offsets.extend(generated.iter().map(|&token| self.advance(token)));

        // Log-probabilities belong to the last tokens, so the lists are matched from their ends.
        let mut logprobs = output.logprobs.iter().rev();
        let tokens = job.prompt.iter().chain(&output.tokens).rev().zip(offsets.into_iter().rev());
        let mut entries: Vec<_> =
            tokens.map(|(&token, text_offset)| Entry { token, logprob: logprobs.next(), text_offset }).collect();
        entries.reverse();
        self.write(&text, &entries, Some(&output.finish_reason))
    }

    fn vocabulary(&self) -> &Vocabulary {
        self.vocabulary.as_ref().expect("an answer that shows tokens has one")
    }

    /// Where the token starts in the text, in characters.
    fn advance(&mut self, token: u32) -> usize {
        let start = self.characters;
        if self.form.logprobs {
            let spelling = self.vocabulary().spelling(token);
            self.characters += self.detokenizer.push(&spelling, false).chars().count();
        }
        start
    }

    /// The prompt's text, and where each of its tokens starts.
    fn echo(&mut self, job: &Job) -> (String, Vec<usize>) {
        let (text, offsets) = match &job.prompt_text {
            Some(text) => (text.clone(), self.locate(text, &job.prompt)),
            None => {
                (self.vocabulary().text(&job.prompt), job.prompt.iter().map(|&token| self.advance(token)).collect())
            }
        };
        (self.detokenizer, self.characters) = (Detokenizer::default(), text.chars().count());
        (text, offsets)
    }

    /// The tokenizer may have added a start token and a space to `text`, and read special tokens in it.
    fn locate(&self, text: &str, tokens: &[u32]) -> Vec<usize> {
        let (mut rest, mut characters) = (text.as_bytes(), 0);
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

    fn write(&self, text: &str, entries: &[Entry<'_>], finish_reason: Option<&str>) -> Value {
        let mut choice = json!({"index": self.index, "logprobs": null, "finish_reason": finish_reason});
        match self.form.api {
            Api::Text => choice["text"] = json!(text),
            Api::Chat if !self.form.stream => {
                choice["message"] = json!({"role": "assistant", "content": text, "refusal": null});
            }
            Api::Chat if text.is_empty() && finish_reason.is_some() => choice["delta"] = json!({}),
            Api::Chat => choice["delta"] = json!({"content": text}),
        }
        if self.form.logprobs && !(self.form.stream && entries.is_empty()) {
            choice["logprobs"] = match self.form.api {
                Api::Chat => self.chat_logprobs(entries),
                Api::Text => self.text_logprobs(entries),
            };
        }
        choice
    }

    fn chat_logprobs(&self, entries: &[Entry<'_>]) -> Value {
        let describe = |token: u32, logprob_q16: i64| {
            let bytes = Some(self.vocabulary().spelling(token)).filter(|bytes| !bytes.is_empty());
            json!({"token": self.name(token), "logprob": nats(logprob_q16), "bytes": bytes})
        };
        let content = entries.iter().filter_map(|&Entry { token, logprob, .. }| {
            let mut entry = describe(token, logprob?.logprob_q16);
            entry["top_logprobs"] = logprob?.top.iter().map(|&(id, logprob_q16)| describe(id, logprob_q16)).collect();
            Some(entry)
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }

    fn text_logprobs(&self, entries: &[Entry<'_>]) -> Value {
        // The token that came is always listed. Where two ids read alike, the likelier is kept.
        let top = |entry: &Entry<'_>| {
            let Logprob { logprob_q16, top } = entry.logprob?;
            let unlikeliest_first = [(entry.token, *logprob_q16)].into_iter().chain(top.iter().copied().rev());
            Some(unlikeliest_first.map(|(id, q16)| (self.name(id), json!(nats(q16)))).collect::<Map<_, _>>())
        };
        json!({
            "tokens": entries.iter().map(|entry| self.name(entry.token)).collect::<Value>(),
            "token_logprobs": entries.iter().map(|entry| Some(nats(entry.logprob?.logprob_q16))).collect::<Value>(),
            "top_logprobs": entries.iter().map(top).collect::<Value>(),
            "text_offset": entries.iter().map(|entry| entry.text_offset).collect::<Value>(),
        })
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
