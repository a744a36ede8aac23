//! Who may reach the service. A route needs a caller unless it is listed here as open.

mod caller;
mod origin;
mod peer;
mod tls;
mod tokens;

use axum::http::HeaderMap;
use joulemux_protocol::ErrorCode;
use tokio::net::TcpStream;

pub(super) use caller::{Caller, Role};
pub(crate) use tls::Tls;
pub(crate) use tokens::Tokens;

use self::origin::Links;
use super::problem::Problem;

/// The rules of one listener.
#[derive(Default)]
pub(crate) struct Access {
    /// Without them each user of the machine is a caller, so the listener must be on loopback.
    pub(crate) tokens: Option<Tokens>,
    pub(crate) tls: Option<Tls>,
    /// Names other than loopback's that a service without tokens answers to.
    pub(crate) hosts: Vec<String>,
}

impl Access {
    /// Without tokens, the caller of every request on a new connection. `node` is this one's name in a cluster.
    pub(super) fn local_user(&self, socket: &TcpStream, node: Option<&str>) -> Result<Caller, Problem> {
        if self.tokens.is_some() {
            return Err(caller::missing_token());
        }
        let uid = peer::peer_uid(socket).map_err(|error| {
            let cause = format!("the service cannot tell which user this connection belongs to, as {error}");
            let fix = "connect from its own machine, or start it with --tokens FILE";
            Problem::new(ErrorCode::Forbidden, format!("{cause}; {fix}"))
        })?;
        Ok(Caller::of_user(uid, node))
    }

    /// The caller of a request to `route`, or `None` on an open route.
    pub(super) fn admit(
        &self,
        route: &str,
        headers: &HeaderMap,
        local_user: &Result<Caller, Problem>,
    ) -> Result<Option<Caller>, Problem> {
        match &self.tokens {
            Some(_) if is_open(route) => Ok(None),
            Some(tokens) => tokens.identify(headers).map(Some),
            None if is_health_check(route) => Ok(None),
            None if is_open(route) => {
                origin::check(headers, &self.hosts, Links::Allowed)?;
                Ok(None)
            }
            None => {
                origin::check(headers, &self.hosts, Links::Refused)?;
                local_user.clone().map(Some)
            }
        }
    }
}

pub(super) fn is_health_check(route: &str) -> bool {
    matches!(route, "/healthz" | "/readyz")
}

/// These hold nothing of any caller: only public keys, hashes and fixed text.
pub(super) fn is_open(route: &str) -> bool {
    is_health_check(route)
        || matches!(route, "/" | "/openapi.json" | "/v1/keys" | "/log/checkpoint" | "/log/witnessed")
        || route.starts_with("/log/tile/")
        || route.starts_with("/ui/")
}
