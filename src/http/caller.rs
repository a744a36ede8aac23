//! Who sent a request, and what they may do.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use super::Problem;

/// A right beyond running one's own jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// May use `measure`, calibrate, readmit fabrics and rotate keys.
    Operator,
    /// May read the log's envelopes.
    Auditor,
}

#[derive(Clone, Debug)]
pub(super) struct Caller {
    name: Arc<str>,
    roles: Arc<[Role]>,
}

impl Caller {
    /// Everybody, in a service without tokens.
    fn local() -> Self {
        Self { name: "local".into(), roles: [Role::Operator, Role::Auditor].into() }
    }

    /// It goes into receipts, and scopes jobs, tensors and the prefix cache. It is never a secret.
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub(super) fn require(&self, role: Role) -> Result<(), Problem> {
        if self.has(role) {
            return Ok(());
        }
        let role = format!("{role:?}").to_lowercase();
        Err(Problem::new("forbidden", format!("this needs a token with the role `{role}`, which {} lacks", self.name)))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(_: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(Self::local())
    }
}
