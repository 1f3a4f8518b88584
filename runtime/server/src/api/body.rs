//! Parses a request's body in bounded memory.

use axum::http::StatusCode;
use inferrum_text::Fields;

use crate::error::ApiError;

/// JSON values that a body may have beyond one for each token of the context.
const SPARE_VALUES: usize = 50_000;
/// Token ids count a quarter, since one request may bring many prompts.
const TOKEN_FIELDS: [&[u8]; 2] = [b"prompt", b"tokens"];
const TOKENS_PER_VALUE: usize = 4;

/// Also checks that it asks for the model that is served, if for any.
pub fn parse(body: &[u8], served: &str, max_len: usize) -> Result<Fields, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // Parsed, each `1,` takes a hundred bytes, so they are counted first.
    let limit = max_len + SPARE_VALUES;
    if let Some(field) = field_past(body, limit) {
        let problem = format_args!(
            "has too many values: a body may have {limit}, or {} token ids, and the context holds {max_len} tokens",
            limit * TOKENS_PER_VALUE
        );
        return Err(ApiError::too_long(&String::from_utf8_lossy(field), problem));
    }
    let mut fields = serde_json::from_slice(body).map(Fields::new).map_err(|error| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            format_args!("the body is not a JSON object: {error}"),
        )
    })?;
    match fields.take::<String>("model", "a string")? {
        Some(asked) if asked != served => Err(ApiError::unknown_model(&asked, served)),
        _ => Ok(fields),
    }
}

/// The top-level field in which the count of values passes `limit`, if it does.
fn field_past(json: &[u8], limit: usize) -> Option<&[u8]> {
    const MAX_NAME_BYTES: usize = 64;
    // In token ids.
    let (mut values, mut depth) = (0, 0);
    let (mut string, mut field): (&[u8], &[u8]) = (b"", b"the body");
    let mut bytes = json.iter().enumerate();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b'"' => {
                let mut escaped = false;
                let (end, _) = bytes.find(|&(_, &byte)| {
                    let closes = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    closes
                })?;
                string = &json[start + 1..end.min(start + 1 + MAX_NAME_BYTES)];
            }
            b':' if depth == 1 => field = string,
            b'[' | b'{' => (values, depth) = (values + TOKENS_PER_VALUE, depth + 1),
            b']' | b'}' => depth -= 1,
            b',' if depth <= 3 && TOKEN_FIELDS.contains(&field) => values += 1,
            b',' => values += TOKENS_PER_VALUE,
            _ => {}
        }
        if values > limit * TOKENS_PER_VALUE {
            return Some(field);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_strings_only() {
        let json = br#"{"a": "[,\",,\\", "b": [{"c": 1}, 2], "d": 3}"#;
        let fields = [1, 2, 4, 5, 6].map(|limit| field_past(json, limit).map(|field| field[0]));
        assert_eq!(fields, [Some(b'a'), Some(b'b'), Some(b'b'), Some(b'b'), None]);
        let ids = br#"{"prompt": [1, 2, 3, 4, 5]}"#;
        assert_eq!([2, 3].map(|limit| field_past(ids, limit).is_some()), [true, false]);
    }
}
