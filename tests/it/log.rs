//! The served and exported log, keys, and crashes.
