//! A bound on what JSON grows to in memory, found before it is parsed.

use crate::JobError;

/// Once parsed, an object takes hundreds of bytes, however short its text.
const MAX_PARTS: u64 = 1 << 16;
/// Enough for a million token ids.
const MAX_VALUES: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct Census {
    /// Objects, lists and fields.
    parts: u64,
    /// Those that follow a comma.
    values: u64,
}

impl Census {
    pub(super) fn of(json: &[u8]) -> Self {
        let (mut census, mut is_in_string, mut bytes) = (Self::default(), false, json.iter());
        while let Some(byte) = bytes.next() {
            match (byte, is_in_string) {
                (b'"', _) => is_in_string = !is_in_string,
                (b'\\', true) => _ = bytes.next(),
                (b'[' | b'{' | b':', false) => census.parts += 1,
                (b',', false) => census.values += 1,
                _ => {}
            }
        }
        census
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self { parts: self.parts + other.parts, values: self.values + other.values }
    }

    pub(super) fn check(self, copies: u64) -> Result<(), JobError> {
        for (count, most, what) in
            [(self.parts, MAX_PARTS, "objects, lists and fields"), (self.values, MAX_VALUES, "values")]
        {
            let count = count.saturating_mul(copies);
            if count > most {
                let detail = format!("the request comes to {count} {what} beside its tensors; use at most {most}");
                return Err(JobError::new("too_large", detail));
            }
        }
        Ok(())
    }
}
