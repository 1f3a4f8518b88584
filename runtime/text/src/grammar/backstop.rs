//! Checks a finished reply with a validator that shares no code with the grammar. It should never
//! object. If it does, the request fails, so that `stop` always means that the reply fits.

use anyhow::{Context, Result, ensure};
use jsonschema::{PatternOptions, Validator};
use serde_json::Value;

use super::schema::{EXACT_FLOAT_DIGITS, Strictness, is_javascript};
use super::shape::Schema;
use super::stack::on_large_stack;

/// For the automaton of one pattern, which takes time to build in proportion.
const MAX_REGEX_BYTES: usize = 1 << 20;
/// The validator may recurse through all of a schema for each level of the reply.
const MAX_RECURSION: usize = 100_000;

#[derive(Debug, thiserror::Error)]
#[error("the reply does not fit its schema")]
pub struct InvalidReply;

/// The errors do not quote the reply, since they are logged.
pub fn check(schema: &Schema, text: &str) -> Result<()> {
    // The validator rounds a long number to a float, which may no longer be a multiple.
    let may_be_rounded = schema.json.contains("\"multipleOf\"") && has_long_number(text);
    if schema.strictness == Strictness::Lenient || may_be_rounded {
        return Ok(());
    }
    on_large_stack(|| {
        let reply: Value =
            serde_json::from_str(text).context("the reply cannot be read as JSON")?;
        let json: Value = serde_json::from_str(&schema.json)?;
        let recursion = objects(&json) * depth(&reply);
        ensure!(recursion <= MAX_RECURSION, "the reply is nested too deeply to be checked");
        let fits = validator(&json).is_none_or(|validator| validator.is_valid(&reply));
        ensure!(fits, InvalidReply);
        Ok(())
    })?
}

/// None if the schema breaks the standard in a way that the grammar forgives, as OpenAPI's do, or
/// has a very large pattern. The grammar alone then decides.
fn validator(schema: &Value) -> Option<Validator> {
    if has_foreign_pattern(schema) {
        return None;
    }
    let options = jsonschema::options()
        .should_validate_formats(true)
        .without_content_media_type_support("application/json")
        .without_content_encoding_support("base64")
        .with_pattern_options(PatternOptions::fancy_regex().size_limit(MAX_REGEX_BYTES));
    options.build(schema).ok()
}

/// Whether a pattern is not JavaScript's. The validator would misread `[[:alpha:]]`, for example.
fn has_foreign_pattern(json: &Value) -> bool {
    let of_keys = json["patternProperties"].as_object().into_iter().flat_map(|rules| rules.keys());
    let mut patterns = of_keys.map(String::as_str).chain(json["pattern"].as_str());
    patterns.any(|it| !is_javascript(it)) || children(json).any(has_foreign_pattern)
}

fn has_long_number(text: &str) -> bool {
    let mut numbers = text.split(|character: char| !matches!(character, '0'..='9' | '.'));
    numbers.any(|number| number.bytes().filter(u8::is_ascii_digit).count() > EXACT_FLOAT_DIGITS)
}

fn children(json: &Value) -> impl Iterator<Item = &Value> {
    let fields = json.as_object().into_iter().flat_map(|fields| fields.values());
    json.as_array().into_iter().flatten().chain(fields)
}

fn objects(json: &Value) -> usize {
    usize::from(json.is_object()) + children(json).map(objects).sum::<usize>()
}

fn depth(json: &Value) -> usize {
    1 + children(json).map(depth).max().unwrap_or(0)
}
