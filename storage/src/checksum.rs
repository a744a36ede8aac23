//! SQLite does not notice a changed byte inside a value, so rows carry a checksum.

/// Notices damage. It is no defence against someone who can write the file.
pub type Checksum = [u8; 16];

/// Of a row's values, in which `None` is a null.
pub fn checksum<'a>(values: impl IntoIterator<Item = Option<&'a [u8]>>) -> Checksum {
    let mut hasher = blake3::Hasher::new();
    for value in values {
        let length = value.map_or(u64::MAX, |bytes| bytes.len() as u64);
        hasher.update(&length.to_le_bytes()).update(value.unwrap_or_default());
    }
    *hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")
}
