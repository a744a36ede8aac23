//! Tokens, TLS, limits, logs and metrics.
