//! Keeps web pages away from a service that has no tokens.
//!
//! A page can send a form to loopback, which `Origin` betrays. It can also point its own name at
//! 127.0.0.1 and then read the answers, which `Host` betrays.

use std::net::IpAddr;

use axum::http::HeaderMap;
use axum::http::uri::Authority;
use joulemux_protocol::ErrorCode;

use crate::http::problem::Problem;

/// Whether another site may link to a route. It cannot read the response either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Links {
    Allowed,
    Refused,
}

pub(super) fn check(headers: &HeaderMap, other_hosts: &[String], links: Links) -> Result<(), Problem> {
    let header = |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let host = header("host");
    if let Some(host) = host.as_deref().filter(|host| !is_ours(host, other_hosts)) {
        let fix = "use localhost, or start the service with --tokens FILE or --allow-host NAME";
        return Err(Problem::new(
            ErrorCode::Forbidden,
            format!("the Host {host:?} is not a name of this machine; {fix}"),
        ));
    }
    let is_foreign = match header("origin") {
        Some(origin) => {
            origin.split_once("://").zip(host).is_none_or(|((_, origin), host)| !origin.eq_ignore_ascii_case(&host))
        }
        // An image or a script is fetched without an `Origin`.
        None => {
            links == Links::Refused
                && header("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none")
        }
    };
    if is_foreign {
        return Err(Problem::new(ErrorCode::Forbidden, "a web page from another origin may not use this service"));
    }
    Ok(())
}

fn is_ours(host: &str, other_hosts: &[String]) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().to_ascii_lowercase();
    name == "localhost"
        || name.ends_with(".localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
        || other_hosts.iter().any(|other| other.eq_ignore_ascii_case(&name))
}
