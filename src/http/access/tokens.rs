//! Bearer tokens. Only their digests are kept, and no message quotes one.

use anyhow::{Context, Result, ensure};
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use joulemux_protocol::ErrorCode;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::caller::{Caller, LOCAL, Role, missing_token};
use crate::http::problem::Problem;

const MIN_TOKEN_BYTES: usize = 16;
const MAX_NAME_BYTES: usize = 64;
const EXAMPLE: &str = r#"echo "alice $(openssl rand -hex 32) operator" >> tokens"#;

#[derive(Debug)]
pub(crate) struct Tokens(Vec<([u8; 32], Caller)>);

impl Tokens {
    /// Reads lines of `NAME TOKEN [ROLE]...`, where the token may be given as `sha256:HEX`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let mut entries: Vec<([u8; 32], Caller)> = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            let words: Vec<&str> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            if !words.is_empty() {
                let entry = parse_entry(&words).with_context(|| format!("line {number}"))?;
                ensure!(entries.iter().all(|known| known.0 != entry.0), "line {number}: this token is listed twice");
                entries.push(entry);
            }
        }
        ensure!(!entries.is_empty(), "it lists no token; add one with: {EXAMPLE}");
        Ok(Self(entries))
    }

    /// One token, for the commands run on this machine.
    pub(crate) fn local(token: &str) -> Self {
        Self(vec![(Sha256::digest(token).into(), Caller::local())])
    }

    pub(super) fn identify(&self, headers: &HeaderMap) -> Result<Caller, Problem> {
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, token) =
            credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(missing_token)?;
        // Digests all have one length, and each is compared whole, so the time tells nothing of any token.
        let digest = Sha256::digest(token.trim());
        let mut identified = None;
        for (known, caller) in &self.0 {
            if known.ct_eq(&digest).into() {
                identified = Some(caller);
            }
        }
        identified.cloned().ok_or_else(|| {
            Problem::new(ErrorCode::Unauthorized, "this token is not known here; ask the operator for another")
        })
    }
}

fn parse_entry(words: &[&str]) -> Result<([u8; 32], Caller)> {
    let ([name, token], roles) = words.split_first_chunk().context("expected NAME TOKEN, and then any roles")?;
    ensure!(
        name.len() <= MAX_NAME_BYTES
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._@-".contains(&byte)),
        "a name has up to {MAX_NAME_BYTES} letters, digits and `._@-`"
    );
    ensure!(*name != LOCAL, "the name `{LOCAL}` is the service's own user's, whose jobs it would open; choose another");
    let digest = if let Some(digits) = token.strip_prefix("sha256:") {
        hex::FromHex::from_hex(digits).ok().context("`sha256:` needs 64 hex digits after it")?
    } else {
        ensure!(
            token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token has {MIN_TOKEN_BYTES} or more ASCII characters; `openssl rand -hex 32` makes one"
        );
        Sha256::digest(token).into()
    };
    let roles: Option<Vec<Role>> =
        roles.iter().map(|word| Role::ALL.into_iter().find(|role| role.name() == *word)).collect();
    Ok((digest, Caller::new(name, &roles.context("the only roles are `operator` and `auditor`")?)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;

    use super::*;

    fn bearing(token: &str) -> HeaderMap {
        HeaderMap::from_iter([(AUTHORIZATION, format!("bearer {token}").parse().unwrap())])
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(256))]

        #[test]
        fn each_token_names_its_caller_and_no_other_text_does(
            entries in prop::collection::btree_map(
                "[!$-~][!-~]{15,40}", ("[a-km-z._@-]{1,9}", subsequence(&Role::ALL, 0..=2), any::<bool>()), 1..5),
            gap in "[ \t]{1,3}",
            line_end in "( # a note)?\r?\n(# a line\n|\n)?",
        ) {
            let digest = |token| format!("sha256:{}", hex::encode(Sha256::digest(token)));
            let mut file = String::new();
            for (token, (name, roles, is_hashed)) in &entries {
                let secret = if *is_hashed { digest(token) } else { token.clone() };
                let roles = roles.iter().map(|role| role.name()).collect::<Vec<_>>().join(&gap);
                file += &format!("{name}{gap}{secret}{gap}{roles}{line_end}");
            }
            let tokens = Tokens::parse(&file).unwrap();
            for (token, (name, roles, _)) in &entries {
                prop_assert_eq!(tokens.identify(&bearing(token)).unwrap(), Caller::new(name, roles));
                for wrong in [&token[1..], &format!("{token}0"), &digest(token), name, ""] {
                    prop_assert!(tokens.identify(&bearing(wrong)).is_err());
                }
            }
        }

        #[test]
        fn a_fault_quotes_no_secret(text in "((SECRET[0-9]{0,20}|sha256:SECRET|operator|é|#)[ \n]){0,8}") {
            if let Err(error) = Tokens::parse(&text) {
                let message = format!("{error:#}");
                prop_assert!(!message.contains("SECRET"));
            }
        }
    }
}
