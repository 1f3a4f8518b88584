//! Changes a JSON document so that it stays JSON, which few changes of its bytes do.

use std::sync::LazyLock;

use rand::prelude::*;
use serde_json::{Value, json};

/// Fields of requests and keywords of schemas, with values at the edges of their ranges.
static FIELDS: LazyLock<Vec<(String, Value)>> = LazyLock::new(|| {
    let lists: serde_json::Map<_, _> = serde_json::from_str(include_str!("fields.json")).unwrap();
    let pairs = lists.iter().flat_map(|(name, values)| {
        values.as_array().into_iter().flatten().map(|value| (name.clone(), value.clone()))
    });
    pairs.collect()
});

/// None if `bytes` are not JSON.
pub fn json(bytes: &[u8], random: &mut StdRng) -> Option<Vec<u8>> {
    let mut document: Value = serde_json::from_slice(bytes).ok()?;
    let graft = random_part(&mut document, random).clone();
    let (name, value) = FIELDS.choose(random)?.clone();
    let part = random_part(&mut document, random);
    match (random.random_range(0..8), part) {
        (0..=3, Value::Object(fields)) => _ = fields.insert(name, value),
        (4 | 5, Value::Object(fields)) => fields.retain(|_, _| random.random_ratio(3, 4)),
        (0..=3, Value::Array(items)) => items.push(graft),
        (4, Value::Array(items)) => items.retain(|_| random.random()),
        (6, part) => *part = graft,
        (7, part @ Value::Object(_)) => {
            let keyword = *["allOf", "anyOf", "oneOf"].choose(random)?;
            *part = json!({keyword: [part.take(), {name: value}]});
        }
        (_, part) => *part = value,
    }
    serde_json::to_vec(&document).ok()
}

fn random_part<'a>(json: &'a mut Value, random: &mut StdRng) -> &'a mut Value {
    let num_children = match json {
        Value::Object(fields) => fields.len(),
        Value::Array(items) => items.len(),
        _ => 0,
    };
    if num_children == 0 || random.random_ratio(1, 3) {
        return json;
    }
    let index = random.random_range(0..num_children);
    let child = match json {
        Value::Object(fields) => fields.values_mut().nth(index),
        _ => json.get_mut(index),
    };
    random_part(child.expect("the index is in range"), random)
}
