//! The OpenAI-compatible routes.
