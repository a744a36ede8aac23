//! A generation's text. A special token adds nothing to it, but a stop string may name one.

use std::ops::Range;

use joulemux_model::Detokenizer;

#[derive(Clone, Default)]
pub(crate) struct OutputText {
    detokenizer: Detokenizer,
    /// Whether the next bytes start a text whose first space is dropped.
    drops_space: bool,
    released_bytes: usize,
    /// Where the detokenizer's text holds the names of special tokens, in order.
    names: Vec<Range<usize>>,
}

impl OutputText {
    pub(crate) fn new(stops: &[String], drops_leading_space: bool) -> Self {
        Self { detokenizer: Detokenizer::new(stops.into()), drops_space: drops_leading_space, ..Self::default() }
    }

    /// Adds a token's bytes, and returns the text that has become final.
    pub(crate) fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        let kept = bytes.strip_prefix(b" ").filter(|_| self.drops_space).unwrap_or(bytes);
        self.drops_space &= bytes.is_empty();
        self.release(kept, is_last)
    }

    /// The same for a special token's name, which only the stop strings see.
    pub(crate) fn push_name(&mut self, name: &str, is_last: bool) -> String {
        let start = self.detokenizer.clone().finish().len();
        self.names.push(start..start + name.len());
        self.release(name.as_bytes(), is_last)
    }

    fn release(&mut self, bytes: &[u8], is_last: bool) -> String {
        let start = self.released_bytes;
        let released = self.detokenizer.push(bytes, is_last);
        self.released_bytes += released.len();
        without(&self.names, released, start)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.detokenizer.has_stopped()
    }

    /// The whole text, if no more tokens come.
    pub(crate) fn whole(&self) -> String {
        without(&self.names, &self.detokenizer.clone().finish(), 0)
    }
}

/// `part` begins at the byte `start` of the detokenizer's text.
fn without(names: &[Range<usize>], part: &str, start: usize) -> String {
    let is_in_a_name =
        |at: usize| names.get(names.partition_point(|name| name.end <= at)).is_some_and(|name| name.start <= at);
    part.char_indices().filter(|(offset, _)| !is_in_a_name(start + offset)).map(|(_, letter)| letter).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_end_the_text_and_is_never_part_of_it() {
        let rows: [(&str, &[&[u8]], &str, bool); _] = [
            ("<end>x", &[b"", b"<end>", b" ", b" a", b" b"], " a b", false),
            ("<end>", &[b"a", b"<end>", b"b"], "a", true),
            ("\n<end>", &[b"a", b"<end>", b"\n", b"<end>"], "a", true),
            ("<end>user", &[b"<end>", b"us", b"<end>", b"us", b"er"], "us", true),
            ("<end>user", &[b"\xC3", b"<end>", b"\xC3", b"\xA9", b"<end>"], "\u{FFFD}é", false),
        ];
        for (stop, tokens, expected, has_stopped) in rows {
            let mut text = OutputText::new(&[stop.into()], true);
            let mut streamed = String::new();
            for (&token, count) in tokens.iter().zip(1..) {
                let is_last = count == tokens.len();
                streamed +=
                    &if token == b"<end>" { text.push_name("<end>", is_last) } else { text.push(token, is_last) };
            }
            assert_eq!((&*streamed, &*text.whole(), text.has_stopped()), (expected, expected, has_stopped), "{stop}");
        }
    }
}
