//! The derived schemas name exactly the fields that are written.

use joulemux_receipts::{Bundle, KeyRange, KeyRotation, PublicKeys, WitnessedCheckpoints};
use serde_json::{Value, json};
use utoipa::{PartialSchema, ToSchema};

use crate::TestLog;

fn field_names(object: &Value) -> Vec<&String> {
    object.as_object().unwrap().keys().collect()
}

#[track_caller]
fn assert_describes<T: ToSchema>(name: &str, written: &Value) {
    assert_eq!(T::name(), name);
    assert_eq!(field_names(&json!(T::schema())["properties"]), field_names(written));
}

#[test]
fn each_schema_has_its_published_name_and_the_fields_of_its_json() {
    let mut node = TestLog::new();
    node.rotate();
    let keys = json!(node.log.public_keys());
    assert_describes::<PublicKeys>("Keys", &keys);
    assert_describes::<KeyRange>("ReceiptKey", &keys["past_receipt_keys"][0]);
    assert_describes::<WitnessedCheckpoints>("Witnessed", &json!(WitnessedCheckpoints::default()));

    let bundle = node.log.bundle("rotation-1-old_key").unwrap().unwrap().to_string();
    assert_describes::<Bundle>("Bundle", &serde_json::from_str(&bundle).unwrap());
    assert_describes::<KeyRotation>("KeyRotation", &node.verified(&bundle).predicate);
}

#[test]
fn the_keys_schema_brings_the_one_that_it_refers_to() {
    let mut schemas = Vec::new();
    PublicKeys::schemas(&mut schemas);
    assert!(schemas.iter().any(|(name, _)| name == "ReceiptKey"));
    assert_eq!(json!(PublicKeys::schema())["properties"]["receipt_key"]["$ref"], "#/components/schemas/ReceiptKey");
}
