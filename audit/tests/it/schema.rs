//! Derives `docs/receipt.schema.json` from the types that are signed.

use std::collections::BTreeMap;
use std::{env, fs};

use joulemux_protocol::{
    AdmissionEntry, CalibrationEntry, CrossCheckEntry, EntryKind, MeterEntry, QuarantineEntry, Receipt, SettlementEntry,
};
use joulemux_receipts::KeyRotation;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::repository_path;

const SCHEMA_FILE: &str = "docs/receipt.schema.json";
const MAX_LINE_CHARS: usize = 160;

#[test]
fn the_published_schema_is_what_the_types_give() {
    let derived = print(&receipt_schema(), 0, Keys::Keywords) + "\n";
    if env::var_os("JOULEMUX_TEST_WRITE_SCHEMA").is_some() {
        fs::write(repository_path(SCHEMA_FILE), &derived).unwrap();
    }
    assert!(
        fs::read_to_string(repository_path(SCHEMA_FILE)).unwrap() == derived,
        "{SCHEMA_FILE} is not what the types give; write it again with \
         `JOULEMUX_TEST_WRITE_SCHEMA=1 cargo test -p joulemux-audit --test it schema`"
    );
}

fn receipt_schema() -> Value {
    let mut definitions = Definitions::new();
    for kind in EntryKind::ALL {
        let schema = match kind {
            EntryKind::Receipt => derive::<Receipt>(&mut definitions),
            EntryKind::CrossCheck => derive::<CrossCheckEntry>(&mut definitions),
            EntryKind::Calibration => derive::<CalibrationEntry>(&mut definitions),
            EntryKind::Meter => derive::<MeterEntry>(&mut definitions),
            EntryKind::Admission => derive::<AdmissionEntry>(&mut definitions),
            EntryKind::Quarantine => derive::<QuarantineEntry>(&mut definitions),
            EntryKind::KeyRotation => derive::<KeyRotation>(&mut definitions),
            EntryKind::Settlement => derive::<SettlementEntry>(&mut definitions),
        };
        definitions.insert(kind.name().into(), schema);
    }
    for schema in definitions.values_mut() {
        simplify(schema);
    }
    add_rules(&mut definitions);

    let mut root = definitions.remove(EntryKind::Receipt.name()).unwrap();
    root["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    root["$id"] = json!("urn:joulemux:receipt:v1");
    root["title"] = json!("The predicate of a joulemux receipt");
    root["description"] = json!(
        "Later versions may add fields, so ignore those that are not named here. The log's other kinds of entry are \
         under $defs. Times that end in _us count from 1970 or are lengths."
    );
    root["$defs"] = json!(definitions);
    root
}

type Definitions = BTreeMap<String, Value>;

/// Returns the type's schema, and adds those that it refers to.
fn derive<T: ToSchema>(definitions: &mut Definitions) -> Value {
    let mut referenced = Vec::new();
    T::schemas(&mut referenced);
    for (name, schema) in referenced {
        let schema = json!(schema);
        let earlier = definitions.insert(name.clone(), schema.clone());
        assert!(earlier.is_none_or(|earlier| earlier == schema), "two types are called {name}");
    }
    json!(T::schema())
}

/// What the types cannot say: which fields come together, and what the log lets a number be.
fn add_rules(definitions: &mut Definitions) {
    definitions.insert("Count".into(), json!({"type": "integer", "minimum": 0, "maximum": 1_u64 << 53}));

    let receipt = definitions.get_mut(EntryKind::Receipt.name()).unwrap();
    receipt["dependentRequired"] = json!({"energy": ["fabric", "route", "timing"]});
    receipt["anyOf"] = json!([
        {"required": ["error"], "properties": {"status": {"enum": ["cancelled", "failed"]}}},
        {"required": ["energy", "bit_identity", "inputs", "output"]},
        {"required": [
            "energy", "bit_identity", "model", "prompt_tokens", "cached_tokens", "steps", "reroutes", "fabric_schedule"
        ]},
    ]);

    let part = definitions.get_mut("EnergyPart").unwrap();
    part["anyOf"] = json!([
        {"required": ["share"], "properties": {"method": {"enum": ["measured", "apportioned"]}}},
        {"required": ["calibration"], "properties": {"method": {"const": "calibrated"}}},
        {"required": ["active_mw"], "properties": {"method": {"const": "estimated"}}},
    ]);
}

/// Turns a schema for OpenAPI into one that stands alone.
fn simplify(schema: &mut Value) {
    let keywords = schema.as_object_mut().unwrap();
    let required = keywords.get("required").cloned().unwrap_or(json!([]));
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("$ref", Value::String(path)) => *path = path.replace("#/components/schemas/", "#/$defs/"),
            ("description", Value::String(text)) => *text = text.replace('\n', " "),
            ("properties", Value::Object(properties)) => {
                for (name, property) in properties {
                    if !required.as_array().unwrap().contains(&json!(name)) {
                        forbid_null(property.as_object_mut().unwrap());
                    }
                    simplify(property);
                }
            }
            ("allOf" | "anyOf" | "oneOf", Value::Array(schemas)) => {
                for schema in schemas {
                    simplify(schema);
                }
            }
            ("items" | "additionalProperties", inner @ Value::Object(_)) => simplify(inner),
            _ => {}
        }
    }
    keywords.remove("default");
    keywords.remove("propertyNames");
    if keywords.get("type") == Some(&json!("integer")) && keywords.get("minimum") == Some(&json!(0)) {
        keywords.retain(|keyword, _| !["type", "format", "minimum"].contains(&keyword.as_str()));
        keywords.insert("$ref".into(), json!("#/$defs/Count"));
    }
}

/// A field that may be left out is never written as null.
fn forbid_null(keywords: &mut Map<String, Value>) {
    if let Some(Value::Array(types)) = keywords.get("type") {
        let own = types.iter().find(|name| *name != "null").unwrap().clone();
        keywords.insert("type".into(), own);
    }
    if let Some(Value::Array(choices)) = keywords.get("oneOf")
        && choices.len() == 2
        && let Some(null) = choices.iter().position(|choice| choice["type"] == "null")
    {
        let own = choices[1 - null].as_object().unwrap().clone();
        keywords.remove("oneOf");
        keywords.extend(own);
    }
}

/// What the keys of an object are.
#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Keywords,
    Names,
}

/// Prints JSON with one field on a line where that fits, and a schema's keywords in the order in which they are read.
fn print(value: &Value, indent: usize, keys: Keys) -> String {
    const KEYWORD_ORDER: [&str; 7] = ["$schema", "$id", "title", "description", "type", "required", "properties"];
    let (open, close, items) = match value {
        Value::Array(items) => ('[', ']', items.iter().map(|item| print(item, indent + 2, Keys::Keywords)).collect()),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            if keys == Keys::Keywords {
                fields.sort_by_key(|(key, _)| {
                    let rank = KEYWORD_ORDER.iter().position(|keyword| keyword == key);
                    (*key == "$defs", rank.unwrap_or(KEYWORD_ORDER.len()))
                });
            }
            let mut items = Vec::new();
            for (key, value) in fields {
                let holds_names = keys == Keys::Keywords && (key == "properties" || key == "$defs");
                let inner = if holds_names { Keys::Names } else { Keys::Keywords };
                items.push(format!("{}: {}", json!(key), print(value, indent + 2, inner)));
            }
            ('{', '}', items)
        }
        scalar => return scalar.to_string(),
    };
    let line = items.join(", ");
    let is_list_of_words = value.as_array().is_some_and(|items| items.iter().all(Value::is_string));
    if is_list_of_words || (!line.contains('\n') && indent + line.chars().count() <= MAX_LINE_CHARS) {
        return format!("{open}{line}{close}");
    }
    let margin = " ".repeat(indent);
    format!("{open}\n{margin}  {}\n{margin}{close}", items.join(&format!(",\n{margin}  ")))
}
