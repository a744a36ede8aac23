//! Helpers for figures and text that the signer chose.

const MAX_MESSAGE_CHARS: usize = 600;

pub(crate) fn saturating_sum(figures: impl IntoIterator<Item = u64>) -> u64 {
    figures.into_iter().fold(0, u64::saturating_add)
}

/// A message that quotes an entry, cut short and with nothing in it that could steer a terminal.
pub(crate) fn printable(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARS).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// Returns an error with the formatted text unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;
