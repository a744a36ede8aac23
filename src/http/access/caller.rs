//! Who sent a request, and what they may do.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::http::Problem;

/// The name of the service's own user, which no token may have.
pub(super) const LOCAL: &str = "local";

/// A right beyond running one's own jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::http) enum Role {
    /// May use `measure`, calibrate, readmit fabrics and rotate keys.
    Operator,
    /// May read the log's envelopes.
    Auditor,
}

impl Role {
    pub(super) const ALL: [Self; 2] = [Self::Operator, Self::Auditor];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator",
            Self::Auditor => "auditor",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::http) struct Caller {
    name: Arc<str>,
    roles: Arc<[Role]>,
}

impl Caller {
    pub(super) fn new(name: &str, roles: &[Role]) -> Self {
        Self { name: name.into(), roles: roles.into() }
    }

    /// Whoever can read the data folder: the service's own user, root, and their commands.
    pub(super) fn local() -> Self {
        Self::new(LOCAL, &Role::ALL)
    }

    /// A user of this machine. No token's name has a colon, and a uid means somebody else on another node.
    pub(super) fn of_user(uid: u32, node: Option<&str>) -> Self {
        // SAFETY: `geteuid` takes no arguments and cannot fail.
        let own_uid = unsafe { libc::geteuid() };
        match node {
            _ if uid == own_uid || uid == 0 => Self::local(),
            Some(node) => Self::new(&format!("uid:{uid}@{node}"), &[]),
            None => Self::new(&format!("uid:{uid}"), &[]),
        }
    }

    /// It goes into receipts, and scopes jobs, tensors and the prefix cache. It is never a secret.
    pub(in crate::http) fn name(&self) -> &str {
        &self.name
    }

    pub(in crate::http) fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub(in crate::http) fn require(&self, role: Role) -> Result<(), Problem> {
        if self.has(role) {
            return Ok(());
        }
        let detail = format!("this needs the role `{}`, which the caller {} lacks", role.name(), self.name);
        Err(Problem::new("forbidden", detail))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        request.extensions.get().cloned().ok_or_else(super::tokens::missing)
    }
}
