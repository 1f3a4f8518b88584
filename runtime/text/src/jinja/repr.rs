//! Values as Python's `str` and `repr` write them. SmolLM3 reads its tools in this form.

use std::borrow::Cow;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::limits::check_bytes;
use crate::controls::BREAK;

/// Writing out a container is slower than copying text, so a unit of fuel buys only this much.
const BYTES_PER_FUEL: usize = 8;

pub fn str<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    if value.is_undefined() {
        return Ok("".into());
    }
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    let mut text = String::new();
    write_value(value, &mut text)?;
    state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64)?;
    Ok(text.into())
}

/// None for an integer, or anything else.
pub fn as_float(value: &Value) -> Option<f64> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    is_float.then(|| f64::try_from(value.clone()).ok())?
}

pub fn float(number: f64) -> String {
    // Rust switches to an exponent at the same sizes, but writes `1e-5` for Python's `1e-05`.
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}

pub fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // Rust escapes the same categories of Unicode, and also an accent that starts a text.
    format!("a{character}").escape_debug().count() == 2
}

fn write_value(value: &Value, text: &mut String) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => text.push_str("Undefined"),
        ValueKind::String => write_string(value.as_str().unwrap_or_default(), text),
        ValueKind::Map => write_items(value, "{", "}", text)?,
        ValueKind::Seq if value.is_tuple() => {
            write_items(value, "(", if value.len() == Some(1) { ",)" } else { ")" }, text)?;
        }
        ValueKind::Seq | ValueKind::Iterable => write_items(value, "[", "]", text)?,
        _ => text.push_str(&as_float(value).map_or_else(|| value.to_string(), float)),
    }
    check_bytes(text.len())
}

fn write_items(value: &Value, open: &str, close: &str, text: &mut String) -> Result<(), Error> {
    text.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        if index > 0 {
            text.push_str(", ");
        }
        write_value(&item, text)?;
        if value.kind() == ValueKind::Map {
            text.push_str(": ");
            write_value(&value.get_item(&item)?, text)?;
        }
    }
    text.push_str(close);
    Ok(())
}

fn write_string(string: &str, text: &mut String) {
    let quote = if string.contains('\'') && !string.contains('"') { '"' } else { '\'' };
    text.push(quote);
    for character in string.chars() {
        let code = u32::from(character);
        match character {
            '\\' | '\n' | '\r' | '\t' => text.extend(character.escape_default()),
            _ if character == quote => text.extend(['\\', quote]),
            _ if character == BREAK || is_printable(character) => text.push(character),
            ..='\u{ff}' => text.push_str(&format!("\\x{code:02x}")),
            '\u{100}'..='\u{ffff}' => text.push_str(&format!("\\u{code:04x}")),
            _ => text.push_str(&format!("\\U{code:08x}")),
        }
    }
    text.push(quote);
}
