//! Who sent a request, and what they may do.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use joulemux_protocol::{ErrorCode, JobRequest};

use crate::http::problem::Problem;

/// The name of the service's own user, which no token may have.
pub(super) const LOCAL: &str = "local";

/// A right beyond running one's own jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::http) enum Role {
    /// May use `measure`, load models, calibrate, readmit fabrics and rotate keys.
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
        if uid == 0 || uid == rustix::process::geteuid().as_raw() {
            return Self::local();
        }
        match node {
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

    /// Only an operator may ask for a job that holds up every other.
    pub(in crate::http) fn authorize(&self, request: &JobRequest) -> Result<(), Problem> {
        if request.measure { self.require(Role::Operator) } else { Ok(()) }
    }

    pub(in crate::http) fn require(&self, role: Role) -> Result<(), Problem> {
        if self.has(role) {
            return Ok(());
        }
        let detail = format!("this needs the role `{}`, which the caller {} lacks", role.name(), self.name);
        Err(Problem::new(ErrorCode::Forbidden, detail))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        request.extensions.get().cloned().ok_or_else(missing_token)
    }
}

pub(super) fn missing_token() -> Problem {
    Problem::new(ErrorCode::Unauthorized, "this route needs a token; send the header `Authorization: Bearer TOKEN`")
}
