use std::borrow::Cow;

use kube::core::Rule;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A Kubernetes quantity as it was written: `2` or `"500Mi"`.
///
/// k8s-openapi's own has a schema without validation, so a mistake would only show once the
/// Deployment is refused.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(untagged)]
pub enum Quantity {
    Integer(i64),
    Text(String),
}

const MAX_LENGTH: usize = 32;
const DECIMAL_SUFFIXES: [&str; 9] = ["n", "u", "m", "k", "M", "G", "T", "P", "E"];
const DECIMAL_EXPONENTS: [i32; 9] = [-9, -6, -3, 3, 6, 9, 12, 15, 18];
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

impl Quantity {
    /// Its value if that is whole, however it is spelt: `2`, `"2.0"`, `"2000m"` or `"2e0"`.
    /// Exact up to 2^53.
    pub fn whole_number(&self) -> Option<i64> {
        self.value().filter(|value| value.fract() == 0.0).map(|value| value as i64)
    }

    /// None if it is no quantity.
    pub fn value(&self) -> Option<f64> {
        let text = self.to_string();
        let number = text.trim_end_matches(char::is_alphabetic);
        let suffix = &text[number.len()..];
        let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        let value: f64 = if let Some(index) = position(&DECIMAL_SUFFIXES) {
            format!("{number}e{}", DECIMAL_EXPONENTS[index]).parse().ok()?
        } else if let Some(index) = position(&BINARY_SUFFIXES) {
            number.parse::<f64>().ok()? * 1024_f64.powi(index as i32 + 1)
        } else {
            text.parse().ok()?
        };
        value.is_finite().then_some(value)
    }

    /// Whether it is nothing, however that is spelt: `0`, `"0.0"`, `"0Gi"` or `"0e3"`.
    pub fn is_zero(&self) -> bool {
        let text = self.to_string();
        let mut number = text.chars().take_while(|character| !character.is_alphabetic());
        !number.any(|character| matches!(character, '1'..='9'))
    }
}

impl std::fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(number) => number.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    /// A pattern, because a map of quantities cannot afford a CEL rule for each: before Kubernetes
    /// 1.34, a rule's estimated cost ignores the `maxLength` of an int-or-string.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "minLength": 1,
            "maxLength": MAX_LENGTH,
            // Kubernetes' own parser needs no digit on either side of the point.
            "pattern": "^[+]?[0-9]*([.][0-9]*)?([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
        })
    }
}

/// For a map of quantities. It explains in words why the pattern refuses an amount, for as many
/// resources as the cost budget has room for.
pub(crate) fn common_amounts_rule() -> Rule {
    Rule::new(
        "['cpu', 'memory', 'ephemeral-storage', 'nvidia.com/gpu'].all(name, !(name in self) \
         || isQuantity(string(self[name])) && !string(self[name]).startsWith('-'))",
    )
    .message("each amount must be a quantity that is not negative, such as 2, 500m or 4Gi, with no B after the unit")
}

/// The quantities that the runtime accepts as a size in bytes.
pub(crate) fn bytes_schema(_: &mut SchemaGenerator) -> Schema {
    let rule = "string(self).matches('^[0-9]+(([.][0-9]+)?(Ki|Mi|Gi|Ti|k|M|G|T))?$') \
                && string(self).matches('[1-9]')";
    let message =
        "must be a positive size in bytes, such as 512Mi or 4Gi, with no B after the unit";
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": MAX_LENGTH,
        "x-kubernetes-validations": [{"rule": rule, "message": message}],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_number_is_read_in_every_spelling() {
        let read = |text: &str| Quantity::Text(text.to_owned()).whole_number();
        assert_eq!(Quantity::Integer(4).whole_number(), Some(4));
        for text in ["4", "+4", "4.", "4.0", "4000m", "0.004k", "4e0", "40E-1", "0.00390625Ki"] {
            assert_eq!(read(text), Some(4), "{text}");
        }
        assert_eq!(read("1Mi"), Some(1 << 20));
        assert_eq!(read("1E"), Some(10_i64.pow(18)));
        for text in ["1.5", "500m", "", "k", "4GB", "inf", "NaN"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
