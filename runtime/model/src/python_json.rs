//! JSON as Python writes it, which may hold `Infinity` and `NaN`.
//!
//! A JSON5 reader takes those. `serde_json`'s own visitor would turn them into `null`, which means
//! "use the default", so this one keeps them as strings: a field that is read then gives an error.

use std::fmt;

use anyhow::{Result, bail};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

/// The reader recurses, and has no limit of its own.
const MAX_DEPTH: usize = 128;

pub(crate) fn parse_object(text: &str) -> Result<Map<String, Value>> {
    match json5::from_str(text)? {
        Document(Value::Object(object)) => Ok(object),
        Document(_) => bail!("it is not a JSON object"),
    }
}

struct Document(Value);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ValueAt { depth: 0 }.deserialize(deserializer).map(Self)
    }
}

#[derive(Clone, Copy)]
struct ValueAt {
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for ValueAt {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(D::Error::custom(format!("it nests deeper than {MAX_DEPTH} levels")));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueAt {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i128<E: Error>(self, value: i128) -> Result<Value, E> {
        self.visit_f64(value as f64)
    }

    /// Tokenizers write 10^30 for "no limit".
    fn visit_u128<E: Error>(self, value: u128) -> Result<Value, E> {
        self.visit_f64(value as f64)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut array = Vec::new();
        while let Some(item) = items.next_element_seed(Self { depth: self.depth + 1 })? {
            array.push(item);
        }
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = entries.next_key()? {
            object.insert(name, entries.next_value_seed(Self { depth: self.depth + 1 })?);
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_python_writes_is_read_and_no_number_becomes_null() {
        let text = r#"{"a": [0.0, Infinity, -Infinity, NaN], "b": 1000000000000000019884624838656,
            "c": {"d": null, "e": "\ud83d\ude00\/\n", "f": -3, "g": true, "h": 1e-05}}"#;
        let wanted = json!({
            "a": [0.0, "inf", "-inf", "NaN"], "b": 1e30,
            "c": {"d": null, "e": "😀/\n", "f": -3, "g": true, "h": 1e-5},
        });
        assert_eq!(Value::Object(parse_object(text).unwrap()), wanted);
    }

    #[test]
    fn deep_nesting_is_an_error_and_no_stack_overflow() {
        let error = parse_object(&format!("{{\"a\": {}", "[".repeat(100_000))).unwrap_err();
        assert!(error.to_string().contains("nests deeper"), "{error}");
    }
}
