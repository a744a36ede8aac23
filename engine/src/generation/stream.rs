//! What a listener hears of a generation while it runs.

use std::fmt;
use std::sync::Arc;

use joulemux_kernels::Logprob;
use serde::{Deserialize, Serialize};

/// One generated token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    /// Its id.
    pub token: u32,
    /// The whole characters that it has made final. The pieces' texts add up to the output's, unless
    /// the job is cancelled while some is held back.
    pub text: String,
    /// Where its step ran.
    pub fabric: Arc<str>,
    /// Present if the job asks for `logprobs`.
    pub logprob: Option<Logprob>,
}

#[derive(Clone)]
pub(crate) struct Listener(Arc<dyn Fn(Piece) + Send + Sync>);

impl Listener {
    pub(crate) fn new(hear: impl Fn(Piece) + Send + Sync + 'static) -> Self {
        Self(Arc::new(hear))
    }

    pub(crate) fn tell(&self, piece: Piece) {
        self.0(piece);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}
