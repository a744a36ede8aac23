//! One list of edits to a bundle, for our verifier and for cosign.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use p256::ecdsa::Signature;
use serde_json::{Value, json};

pub(crate) const ENTRY: &str = "/verificationMaterial/tlogEntries/0";
pub(crate) const PROOF: &str = "/verificationMaterial/tlogEntries/0/inclusionProof";
pub(crate) const NOTE: &str = "/verificationMaterial/tlogEntries/0/inclusionProof/checkpoint/envelope";
const PAYLOAD: &str = "/dsseEnvelope/payload";
const SIGNATURE: &str = "/dsseEnvelope/signatures/0/sig";

pub(crate) struct Edit {
    pub(crate) name: String,
    pub(crate) json: String,
}

impl Edit {
    fn new(bundle: &Value, verb: &str, pointer: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut edited = bundle.clone();
        edit(edited.pointer_mut(pointer).unwrap());
        let place = pointer.replace(PROOF, "proof").replace(ENTRY, "entry");
        let name = format!("{verb} {}", place.trim_start_matches('/')).trim().to_owned();
        assert_ne!(edited, *bundle, "{name} changes nothing");
        Self { name, json: edited.to_string() }
    }
}

/// The pointer of every value in `value`, its own included.
pub(crate) fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below = children
        .into_iter()
        .flat_map(|(key, child)| pointers(child).into_iter().map(move |rest| format!("/{key}{rest}")));
    std::iter::once(String::new()).chain(below).collect()
}

pub(crate) fn decode(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()
}

/// Changes of meaning: each value changed and removed, and forgeries made with `other`, a second
/// bundle from the same log.
pub(crate) fn of_content(bundle: &Value, other: &Value) -> Vec<Edit> {
    let mut edits = Vec::new();
    for pointer in pointers(bundle) {
        edits.push(match bundle.pointer(&pointer).unwrap() {
            Value::String(_) => Edit::new(bundle, "change", &pointer, change),
            Value::Array(_) => Edit::new(bundle, "repeat an item of", &pointer, repeat_item),
            _ => Edit::new(bundle, "add a field to", &pointer, |object| object["extra"] = json!(1)),
        });
        if let Some((parent, key)) = pointer.rsplit_once('/') {
            edits.push(Edit::new(bundle, &format!("remove {key} from"), parent, |parent| {
                match parent {
                    Value::Array(items) => items.remove(key.parse().unwrap()),
                    _ => parent.as_object_mut().unwrap().remove(key).unwrap(),
                };
            }));
        }
    }
    for pointer in ["/dsseEnvelope", PROOF, NOTE] {
        let swap = |value: &mut Value| *value = other.pointer(pointer).unwrap().clone();
        edits.push(Edit::new(bundle, "swap", pointer, swap));
    }
    edits.extend(forgeries(bundle));
    edits
}

fn forgeries(bundle: &Value) -> Vec<Edit> {
    let set = |pointer, text: &'static str| {
        Edit::new(bundle, &format!("write {text} in"), pointer, |value| *value = text.into())
    };
    vec![
        Edit::new(bundle, "lower the energy in", PAYLOAD, |payload| {
            let text = String::from_utf8(decode(payload)).unwrap().replace(":41", ":14");
            *payload = BASE64_STANDARD.encode(text).into();
        }),
        // The same signature with s negated is valid ECDSA too.
        Edit::new(bundle, "negate", SIGNATURE, |value| {
            let (r, s) = Signature::from_der(&decode(value)).unwrap().split_scalars();
            *value = BASE64_STANDARD.encode(Signature::from_scalars(r, -s).unwrap().to_der()).into();
        }),
        Edit::new(bundle, "lower both indices in", ENTRY, |entry| {
            entry["logIndex"] = json!("5");
            entry["inclusionProof"]["logIndex"] = json!("5");
        }),
        Edit::new(bundle, "add integratedTime to", ENTRY, |entry| {
            entry["integratedTime"] = json!("1700000000");
        }),
        Edit::new(bundle, "add inclusionPromise to", ENTRY, |entry| {
            entry["inclusionPromise"] = json!({"signedEntryTimestamp": "AAAA"});
        }),
        Edit::new(bundle, "add a timestamp to", "/verificationMaterial", |material| {
            let timestamps = json!({"rfc3161Timestamps": [{"signedTimestamp": "AAAA"}]});
            material["timestampVerificationData"] = timestamps;
        }),
        Edit::new(bundle, "add an unknown log to", "/verificationMaterial/tlogEntries", |entries| {
            repeat_item(entries);
            change(&mut entries[1]["logId"]["keyId"]);
        }),
        Edit::new(bundle, "add an unknown signer to", "/dsseEnvelope/signatures", |signatures| {
            signatures.as_array_mut().unwrap().push(json!({"sig": "AAAA", "keyid": "other"}));
        }),
        Edit::new(bundle, "repeat the signature in", NOTE, |note| {
            let text = note.as_str().unwrap();
            *note = format!("{text}{}\n", text.lines().last().unwrap()).into();
        }),
        Edit::new(bundle, "rename the origin in", NOTE, |note| {
            *note = note.as_str().unwrap().replace(".invalid", ".example").into();
        }),
        set("/mediaType", "application/vnd.dev.sigstore.bundle+json;version=0.2"),
        set("/verificationMaterial/tlogEntries/0/kindVersion/kind", "dsse"),
        set("/verificationMaterial/tlogEntries/0/kindVersion/version", "0.0.1"),
    ]
}

/// Other spellings of the same values, which protobuf's JSON allows.
pub(crate) fn of_spelling(bundle: &Value) -> Vec<Edit> {
    let index = format!("{ENTRY}/logIndex");
    let text = bundle.to_string();
    let rewrite = |name: &str, from: &str, to: &str| {
        assert!(text.contains(from));
        Edit { name: name.into(), json: text.replacen(from, to, 1) }
    };
    let key = r#""payloadType":"#;
    vec![
        Edit::new(bundle, "unquote", &index, |value| *value = json!(6)),
        Edit::new(bundle, "zero-pad", &index, |value| *value = json!("06")),
        Edit::new(bundle, "use URL-safe base64 in", &format!("{PROOF}/rootHash"), |value| {
            *value = BASE64_URL_SAFE_NO_PAD.encode(decode(value)).into();
        }),
        Edit::new(bundle, "use an array for", &format!("{ENTRY}/logId"), |value| {
            *value = json!([value["keyId"]]);
        }),
        rewrite("use a snake_case key", "mediaType", "media_type"),
        rewrite("repeat a key", key, &format!("{key}\"text/plain\",{key}")),
    ]
}

/// The bundle with a well-formed signature line from an unknown key on its checkpoint.
pub(crate) fn cosigned(bundle: &Value) -> Edit {
    Edit::new(bundle, "cosign", NOTE, |note| {
        let signature = BASE64_STANDARD.encode([7; 76]);
        *note = format!("{}\u{2014} witness.invalid {signature}\n", note.as_str().unwrap()).into();
    })
}

/// The smallest change that keeps a value well formed.
fn change(value: &mut Value) {
    let text = value.as_str().unwrap();
    *value = if let Ok(number) = text.parse::<u64>() {
        (number + 1).to_string()
    } else if let Some(mut bytes) = BASE64_STANDARD.decode(text).ok().filter(|b| b.len() >= 32) {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        BASE64_STANDARD.encode(bytes)
    } else if text.contains("\n7\n") {
        text.replace("\n7\n", "\n8\n")
    } else {
        format!("{text}x")
    }
    .into();
}

fn repeat_item(array: &mut Value) {
    let items = array.as_array_mut().unwrap();
    items.push(items[0].clone());
}
