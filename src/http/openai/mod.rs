//! The routes that OpenAI's clients call.

use super::Routes;

pub(super) fn routes() -> Routes {
    Routes::default()
}
