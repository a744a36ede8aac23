//! Where bytes become text. Editors and shells on Windows add byte-order marks, and some save UTF-16.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Reads UTF-8 with or without a byte-order mark, or UTF-16 with one. UTF-8 is not copied.
/// Gives `None` if the bytes are not valid text.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (encoding, bom_len) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    encoding.decode_without_bom_handling_and_without_replacement(&bytes[bom_len..])
}

/// Drops a UTF-8 byte-order mark and looks no further, for JSON: its parser checks the rest, and says where it fails.
pub fn strip_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKED: &str = "\u{feff}é = '😀'";

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        let little_endian: Vec<u8> = MARKED.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian: Vec<u8> = MARKED.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [MARKED.as_bytes(), strip_bom(MARKED.as_bytes()), &little_endian, &big_endian] {
            assert_eq!(decode(bytes).unwrap(), "é = '😀'");
        }
    }

    #[test]
    fn utf8_is_borrowed() {
        assert!(matches!(decode(MARKED.as_bytes()), Some(Cow::Borrowed(_))));
    }

    #[test]
    fn broken_text_is_refused() {
        assert_eq!(decode(b"caf\xE9"), None);
        assert_eq!(decode(b"\xFF\xFEa\0b"), None, "half a UTF-16 unit");
        assert_eq!(decode(b"\xFF\xFE\x3D\xD8"), None, "a lone surrogate");
    }
}
