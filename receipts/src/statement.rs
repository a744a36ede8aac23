//! The signed claim: an in-toto Statement v1 with one subject.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::envelope::pae;
use crate::merkle::{Hash, sha256};
use crate::{Error, json};

const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";

/// JavaScript and protobuf read every number as a double, which rounds larger integers.
const MAX_INTEGER: u64 = 1 << 53;
/// Well inside the nesting that verifiers' parsers accept, so that what is logged can be read.
const MAX_DEPTH: usize = 32;
pub(crate) const MAX_PAYLOAD_BYTES: usize = 16 << 20;

/// A claim to sign and log.
#[derive(Clone, Debug)]
pub struct LogStatement {
    /// Finds the entry again, and is unique in the log. It is signed as the predicate's `id`, which
    /// is added if absent, so no two entries have the same digest. Entries that share a predicate's
    /// `id` differ in its `attempt`, and are found by `<id>.<attempt>`.
    pub id: String,
    /// Gives the predicate type, `urn:joulemux:<kind>:v1`.
    pub kind: &'static str,
    /// What the subject is called, such as `output.npy`.
    pub subject_name: String,
    /// The SHA-256 of the exact bytes that the claim is about.
    pub subject_sha256: [u8; 32],
    /// A JSON object with no floats and no integers beyond 2^53.
    pub predicate: Value,
}

pub(crate) fn predicate_type(kind: &str) -> String {
    format!("urn:joulemux:{kind}:v1")
}

/// An entry has its predicate's id, or that and the number of its attempt.
pub(crate) fn is_entry_id(entry_id: &str, predicate: &Value) -> bool {
    predicate["id"].as_str().is_some_and(|id| entry_id == id || entry_id == format!("{id}.{}", predicate["attempt"]))
}

impl LogStatement {
    /// The SHA-256 of the bytes that get signed. It names the entry in its leaf, in an audit and in
    /// any entry that cites it, whichever key signs it.
    pub fn digest(&self) -> Result<[u8; 32], Error> {
        Ok(sha256(&[&pae(&self.payload()?)]))
    }

    /// The bytes to sign, unless some verifier would misread them.
    pub(crate) fn payload(&self) -> Result<Vec<u8>, Error> {
        let invalid = |detail| Err(Error::InvalidStatement { detail });
        let in_word = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
        if self.id.is_empty() || self.subject_name.is_empty() {
            return invalid("its id and subject name must not be empty".into());
        }
        if self.kind.is_empty() || !self.kind.bytes().all(in_word) {
            return invalid(format!("its kind {:?} must be one lower-case word", self.kind));
        }
        let Some(fields) = self.predicate.as_object() else {
            return invalid("its predicate must be a JSON object".into());
        };
        let id = match fields.get("id") {
            None => Some(self.id.as_str()),
            Some(_) if is_entry_id(&self.id, &self.predicate) => None,
            Some(id) => return invalid(format!("predicate.id is {id}, but the entry's id is {:?}", self.id)),
        };
        if let Err(fault) = check_portable(&self.predicate, 0) {
            return invalid(format!("predicate{fault}"));
        }
        let digest = Digest { sha256: hex::encode(self.subject_sha256) };
        let header = StatementHeader {
            statement_type: STATEMENT_TYPE.into(),
            subject: [Subject { name: self.subject_name.clone(), digest }],
            predicate_type: predicate_type(self.kind),
        };
        let payload = json::compact(&StatementJson { header, predicate: PredicateJson { id, fields } });
        if payload.len() > MAX_PAYLOAD_BYTES {
            return invalid(format!(
                "it is {} bytes, over the limit of {MAX_PAYLOAD_BYTES}; bind bulky data by digest",
                payload.len()
            ));
        }
        Ok(payload.into_bytes())
    }
}

/// Finds a value that not every JSON parser reads alike. The error starts with its path.
fn check_portable(value: &Value, depth: usize) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!(" is nested more than {MAX_DEPTH} deep"));
    }
    match value {
        Value::Number(number) => match number.as_i128() {
            Some(integer) if integer.unsigned_abs() <= MAX_INTEGER.into() => Ok(()),
            Some(_) => Err(format!(" is {number}, beyond 2^53; write it as a decimal string")),
            None => Err(format!(" is the float {number}; write it as an integer or a string")),
        },
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                check_portable(item, depth + 1).map_err(|fault| format!("[{index}]{fault}"))?;
            }
            Ok(())
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                check_portable(field, depth + 1).map_err(|fault| format!(".{key}{fault}"))?;
            }
            Ok(())
        }
        Value::Null | Value::Bool(_) | Value::String(_) => Ok(()),
    }
}

/// What a payload says.
pub(crate) struct ParsedStatement {
    pub(crate) predicate_type: String,
    pub(crate) subject_name: String,
    pub(crate) subject_sha256: Hash,
    pub(crate) predicate: Value,
}

impl ParsedStatement {
    pub(crate) fn parse(payload: &[u8]) -> Result<Self, String> {
        let mut statement = json::parse_unambiguous(payload).map_err(|error| error.to_string())?;
        let predicate = statement.as_object_mut().and_then(|fields| fields.remove("predicate"));
        let predicate = predicate.filter(Value::is_object).ok_or("it has no predicate object")?;
        let StatementHeader { statement_type, subject: [subject], predicate_type } = json::exactly(&statement)?;
        if statement_type != STATEMENT_TYPE {
            return Err(format!("_type is {statement_type:?}, not {STATEMENT_TYPE:?}"));
        }
        let mut subject_sha256 = Hash::default();
        hex::decode_to_slice(&subject.digest.sha256, &mut subject_sha256)
            .map_err(|error| format!("the subject's digest is not a SHA-256 in hex: {error}"))?;
        Ok(Self { predicate_type, subject_name: subject.name, subject_sha256, predicate })
    }
}

#[derive(Serialize)]
struct StatementJson<'a> {
    #[serde(flatten)]
    header: StatementHeader,
    predicate: PredicateJson<'a>,
}

#[derive(Serialize)]
struct PredicateJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(flatten)]
    fields: &'a Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StatementHeader {
    #[serde(rename = "_type")]
    statement_type: String,
    subject: [Subject; 1],
    predicate_type: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Subject {
    name: String,
    digest: Digest,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Digest {
    sha256: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the key holder can get these past the signature check, so they are tested here.
    #[test]
    fn an_ambiguous_or_foreign_payload_is_refused() {
        let statement = LogStatement {
            id: "1".into(),
            kind: "receipt",
            subject_name: "out".into(),
            subject_sha256: [0xab; 32],
            predicate: serde_json::json!({"a": {"b": 1}, "id": "1"}),
        };
        let payload = String::from_utf8(statement.payload().unwrap()).unwrap();
        assert_eq!(ParsedStatement::parse(payload.as_bytes()).unwrap().predicate, statement.predicate);
        for (from, to, reason) in [
            (r#""b":1"#, r#""b":1,"\u0062":2"#, "duplicate key \"b\""),
            ("Statement/v1", "Statement/v0.1", "_type"),
            ("abab\"", "\"", "digest"),
            ("}}],", "}},{}],", "subject"),
            (r#"{"a":{"b":1},"id":"1"}"#, "7", "predicate"),
            (r#"{"_type""#, r#"{"extra":1,"_type""#, "unknown field"),
        ] {
            let error = ParsedStatement::parse(payload.replace(from, to).as_bytes()).err().unwrap();
            assert!(error.contains(reason), "{error}");
        }
    }
}
