//! Parses a body's JSON in bounded memory, and says what is wrong with one that is not JSON.

use axum::http::StatusCode;
use serde_json::{Map, Value};

use crate::error::ApiError;

/// The JSON values that a body may have beyond one for each token of the context.
const SPARE_VALUES: usize = 50_000;
/// Token ids in these fields count a quarter, since one request may bring many prompts.
const TOKEN_FIELDS: [&[u8]; 2] = [b"prompt", b"tokens"];
const TOKENS_PER_VALUE: usize = 4;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The length of `\ud83d`.
const ESCAPE_BYTES: usize = 6;

/// `max_len` is the length of the model's context.
pub fn parse_object(body: &[u8], max_len: usize) -> Result<Map<String, Value>, ApiError> {
    let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    // Each `1,` takes a hundred bytes once it is parsed, so the values are counted first.
    let limit = max_len + SPARE_VALUES;
    if let Some(field) = field_past(body, limit) {
        let problem = format_args!(
            "has too many values: a body may have {limit}, or {} token ids, and the context holds {max_len} tokens",
            limit * TOKENS_PER_VALUE
        );
        return Err(ApiError::too_long(&String::from_utf8_lossy(field), problem));
    }
    serde_json::from_slice(body)
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, explain(body, &error)))
}

/// serde_json does not say that a text was cut in the middle of a character.
fn explain(body: &[u8], error: &serde_json::Error) -> String {
    if let Some((offset, unit)) = unpaired_surrogate(body) {
        return format!(
            "the body has half of a character at byte {offset}: \\u{unit:x} is an unpaired UTF-16 \
             surrogate, as when a string is cut in the middle of an emoji"
        );
    }
    match str::from_utf8(body) {
        Ok(_) => format!("the body is not a JSON object: {error}"),
        Err(error) => format!("the body is not UTF-8 at byte {}", error.valid_up_to()),
    }
}

/// The offset and the value of the first `\u` escape that is half of a surrogate pair on its own.
fn unpaired_surrogate(json: &[u8]) -> Option<(usize, u16)> {
    let escaped_unit = |offset: usize| {
        let digits = json.get(offset..offset + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut offset = 0;
    loop {
        offset += json.get(offset..)?.iter().position(|&byte| byte == b'\\')?;
        match (escaped_unit(offset), escaped_unit(offset + ESCAPE_BYTES)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => offset += 2 * ESCAPE_BYTES,
            (Some(unit @ 0xd800..=0xdfff), _) => return Some((offset, unit)),
            // The escaped character may be a backslash itself.
            _ => offset += 2,
        }
    }
}

/// The top-level field in which the count of values passes `limit`, if it does.
fn field_past(json: &[u8], limit: usize) -> Option<&[u8]> {
    const MAX_NAME_BYTES: usize = 64;
    // A token id adds 1 to the count, and any other value `TOKENS_PER_VALUE`.
    let mut values = 0;
    let mut depth = 0;
    let mut string: &[u8] = b"";
    let mut field: &[u8] = b"the body";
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
            b'[' | b'{' => {
                values += TOKENS_PER_VALUE;
                depth += 1;
            }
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

    #[test]
    fn half_of_a_character_is_named_as_the_cause() {
        let message = |body: &[u8]| parse_object(body, 64).unwrap_err().message;
        for (text, offset, unit) in [
            (r"Nice \ud83d", 12, "d83d"),
            (r"\uDE00 is the rest", 7, "de00"),
            (r"\ud83d\n", 7, "d83d"),
            (r"\ud83d\ud83d\ude00", 7, "d83d"),
            (r"\ud83d\ude00\\ud83d\ud83e", 26, "d83e"),
        ] {
            let message = message(format!(r#"{{"a": "{text}"}}"#).as_bytes());
            let wanted = format!("half of a character at byte {offset}: \\u{unit} is an unpaired");
            assert!(message.contains(&wanted), "{text}: {message}");
        }
        assert_eq!(message(b"{\"a\": \"\xf0\x9f\"}"), "the body is not UTF-8 at byte 7");
        assert!(message(br#"{"a": "\ud83d\ude00"#).contains("not a JSON object: EOF"));
    }
}
