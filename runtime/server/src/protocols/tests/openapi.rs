//! The OpenAPI document. `make test-clients` checks the server's replies against it.

use serde_json::{Value, json};

use crate::protocols::openapi::document;

fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(fields) => {
            let own = fields.get("$ref").and_then(Value::as_str);
            fields.values().flat_map(references).chain(own).collect()
        }
        Value::Array(items) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_reference_leads_somewhere() {
    let document = document();
    let references = references(&document);
    assert!(references.len() > 30, "{references:?}");
    for reference in references {
        assert!(document.pointer(&reference[1..]).is_some(), "{reference}");
    }
}

#[test]
fn a_request_has_the_ranges_and_the_required_fields_of_its_types() {
    let document = document();
    let chat = &document["components"]["schemas"]["ChatRequest"];
    assert_eq!(chat["required"], json!(["messages"]));
    let penalty = &chat["properties"]["repetition_penalty"];
    assert_eq!([&penalty["minimum"], &penalty["maximum"]], [&json!(0.01), &json!(100)]);
    assert_eq!(penalty["type"], json!(["number", "null"]));
}
