//! From the bytes of tokens to streamed text, and the strings that stop a generation.

/// Builds a generation's text from its tokens' bytes, and says how much of it is final. The work for
/// a token does not grow with the text.
#[derive(Clone, Debug, Default)]
pub struct Detokenizer {
    stops: Vec<String>,
    text: String,
    /// The rest of `text` may yet turn out to start a stop string.
    released_bytes: usize,
    /// The start of a character whose end has not come.
    partial: Vec<u8>,
    stopped: bool,
}

impl Detokenizer {
    /// `stops` end the text, and never appear in it.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, ..Self::default() }
    }

    /// Adds one token's bytes, and returns the text that has become final. With `is_last`, nothing is
    /// held back.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> &str {
        let start = self.released_bytes;
        if self.stopped {
            return "";
        }
        self.append(bytes, is_last);
        if let Some(offset) = self.stops.iter().filter_map(|stop| self.text[start..].find(stop)).min() {
            self.text.truncate(start + offset);
            self.stopped = true;
        }
        let end = self.text.len();
        self.released_bytes = if is_last || self.stopped {
            end
        } else {
            (start..end).find(|&at| self.may_start_a_stop(at)).unwrap_or(end)
        };
        &self.text[start..self.released_bytes]
    }

    /// Whether a stop string has been met.
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The whole text, if no more tokens come.
    pub fn finish(mut self) -> String {
        self.push(&[], true);
        self.text
    }

    fn may_start_a_stop(&self, at: usize) -> bool {
        self.text.get(at..).is_some_and(|tail| self.stops.iter().any(|stop| stop.starts_with(tail)))
    }

    /// Replaces what is not UTF-8 exactly as [`String::from_utf8_lossy`] would in the whole text.
    fn append(&mut self, bytes: &[u8], is_last: bool) {
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_cut_short = !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole_bytes = self.partial.len() - if is_cut_short { tail.len() } else { 0 };
        self.text += &String::from_utf8_lossy(&self.partial[..whole_bytes]);
        self.partial.drain(..whole_bytes);
    }
}
