//! The `tojson` filter of `transformers`: Python's `json.dumps`, where Jinja's would escape HTML.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::limits::{MAX_VALUE_BYTES, check_bytes, is_container};
use super::repr;
use crate::controls::BREAK;

pub fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?);
    let indent = indent.or(options.get("indent")?).map(indentation).transpose()?;
    let (comma, colon) = match options.get::<Option<Serde<(String, String)>>>("separators")? {
        Some(Serde(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let sort_keys = options.get::<Option<Value>>("sort_keys")?.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    let text = Style { indent, comma, colon, sort_keys }.text(value)?;
    if ensure_ascii.is_some_and(|flag| flag.is_true()) {
        return Ok(text.encode_utf16().map(escape).collect());
    }
    Ok(text)
}

/// As `json.dumps` writes it by default, which is how models learnt to read JSON.
pub fn spaced(value: &serde_json::Value) -> Result<String, Error> {
    let style =
        Style { indent: None, comma: ", ".to_owned(), colon: ": ".to_owned(), sort_keys: false };
    style.text(&Serde(value).into())
}

/// `indent` is a text, or a number of spaces.
fn indentation(indent: Value) -> Result<String, Error> {
    if let Some(text) = indent.as_str() {
        return Ok(text.to_owned());
    }
    let width = i64::try_from(indent)?.max(0) as usize;
    check_bytes(width)?;
    Ok(" ".repeat(width))
}

fn escape(unit: u16) -> String {
    match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).into(),
        _ if u32::from(unit) == u32::from(BREAK) => BREAK.into(),
        _ => format!("\\u{unit:04x}"),
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn scalar(value: &Value) -> String {
    if let Some(number) = repr::as_float(value) {
        return repr::float(number).replace("inf", "Infinity").replace("nan", "NaN");
    }
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => "null".to_owned(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number => value.to_string(),
        _ => quoted(&value.to_string()),
    }
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl Style {
    fn text(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(value, 0, &mut text).map(|()| text)
    }

    fn write(&self, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        if !is_container(value) {
            return append(text, &scalar(value));
        }
        let is_map = value.kind() == ValueKind::Map;
        // Of a map, these are the keys.
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        append(text, if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                append(text, &self.comma)?;
            }
            self.new_line(depth + 1, text)?;
            if is_map {
                append(text, &item.as_str().map_or_else(|| quoted(&scalar(item)), quoted))?;
                append(text, &self.colon)?;
                self.write(&value.get_item(item)?, depth + 1, text)?;
            } else {
                self.write(item, depth + 1, text)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth, text)?;
        }
        append(text, if is_map { "}" } else { "]" })
    }

    fn new_line(&self, depth: usize, text: &mut String) -> Result<(), Error> {
        let Some(indent) = &self.indent else { return Ok(()) };
        append(text, "\n")?;
        (0..depth).try_for_each(|_| append(text, indent))
    }
}

/// Indentation can make a deeply nested value hundreds of times as long as it was in the request.
fn append(text: &mut String, more: &str) -> Result<(), Error> {
    if text.len() + more.len() > MAX_VALUE_BYTES {
        return Err(ErrorKind::WriteFailure.into());
    }
    text.push_str(more);
    Ok(())
}
