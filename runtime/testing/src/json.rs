//! Reading and changing JSON objects.

use std::fs;
use std::path::Path;

use serde_json::Value;

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: &Path, changes: Value) {
    fs::write(path, with(&read_json(path), changes).to_string()).unwrap();
}

/// `object` with the top-level fields of `changes` in place of its own.
pub fn with(object: &Value, changes: Value) -> Value {
    let mut object = object.as_object().unwrap().clone();
    object.extend(changes.as_object().unwrap().clone());
    object.into()
}
