//! The operators, filters and tests that MiniJinja lacks, or has with another meaning.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::limits::{is_container, refusal};
use super::{methods, repr};

// The compiler puts calls of these in place of the operators.
pub const MODULO: &str = "%";
pub const CONCAT: &str = "~";

pub fn add_to(environment: &mut Environment) {
    environment.add_function(MODULO, modulo);
    environment.add_function(CONCAT, concat);

    environment.add_filter("string", |state: &State, value: &Value| {
        repr::str(state, value).map(String::from)
    });
    environment.add_filter("float", float);
    environment.add_filter("int", int);
    environment.add_filter("trim", trim);
    environment.add_filter("center", center);
    environment.add_filter("wordcount", wordcount);
    environment.add_filter("truncate", truncate);
    environment.add_function("joiner", minijinja_contrib::globals::joiner);

    // In Python, a string and a dict are sequences, and `None` is not iterable.
    environment.add_test("sequence", has_items);
    environment.add_test("iterable", has_items);
}

fn has_items(value: &Value) -> bool {
    is_container(value) || matches!(value.kind(), ValueKind::String | ValueKind::Undefined)
}

fn concat(state: &State, left: &Value, right: &Value) -> Result<String, Error> {
    Ok([repr::str(state, left)?, repr::str(state, right)?].concat())
}

/// Formats a string as `printf` does, or gives a remainder with the sign of the divisor.
fn modulo(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let mut arguments = vec![left.clone()];
        if right.is_tuple() {
            arguments.extend(right.try_iter()?);
        } else {
            arguments.push(right.clone());
        }
        return state.apply_filter("format", &arguments);
    }
    let impossible =
        || refusal(format!("cannot take this {} modulo {}", left.kind(), right.kind()));
    if left.is_integer() && right.is_integer() {
        let divisor = i128::try_from(right.clone())?;
        let rest = i128::try_from(left.clone())?.checked_rem(divisor).ok_or_else(impossible)?;
        let has_other_sign = rest != 0 && (rest < 0) != (divisor < 0);
        return Ok(Value::from(if has_other_sign { rest + divisor } else { rest }));
    }
    let divisor = f64::try_from(right.clone()).ok().filter(|&divisor| divisor != 0.0);
    let divisor = divisor.ok_or_else(impossible)?;
    let rest = f64::try_from(left.clone()).map_err(|_| impossible())? % divisor;
    let has_other_sign = rest != 0.0 && (rest < 0.0) != (divisor < 0.0);
    Ok(Value::from(if has_other_sign { rest + divisor } else { rest }))
}

/// What is no number becomes the default, where MiniJinja's filter fails without one.
fn float(
    state: &State,
    value: &Value,
    default: Option<Value>,
    options: Kwargs,
) -> Result<Value, Error> {
    let default = default.or(options.get("default")?).unwrap_or(Value::from(0.0));
    filters::float(state, &trimmed(value), Some(default), options)
}

/// Likewise.
fn int(
    state: &State,
    value: &Value,
    default: Option<Value>,
    base: Option<u32>,
    options: Kwargs,
) -> Result<Value, Error> {
    let default = default.or(options.get("default")?).unwrap_or(Value::from(0));
    filters::int(state, &trimmed(value), Some(default), base, options)
}

/// Python reads a number with white space around it.
fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

/// That of `minijinja_contrib` takes its arguments only by name.
fn truncate(
    text: &str,
    length: Option<usize>,
    cuts_words: Option<bool>,
    end: Option<&str>,
    options: Kwargs,
) -> Result<String, Error> {
    let length = length.or(options.get("length")?).unwrap_or(255);
    let cuts_words = cuts_words.or(options.get("killwords")?).unwrap_or(false);
    let end = end.or(options.get("end")?).unwrap_or("...");
    let leeway = options.get::<Option<usize>>("leeway")?.unwrap_or(5);
    options.assert_all_used()?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.to_owned());
    }
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    match kept.rsplit_once(' ') {
        Some((words, _)) if !cuts_words => Ok(words.to_owned() + end),
        _ => Ok(kept + end),
    }
}

fn trim(state: &mut State, value: &Value, characters: Option<Value>) -> Result<Value, Error> {
    let text = Value::from(repr::str(state, value)?);
    methods::call(state, &text, "strip", characters.as_slice())
}

fn center(state: &mut State, value: &Value, width: Option<Value>) -> Result<Value, Error> {
    let text = Value::from(repr::str(state, value)?);
    methods::call(state, &text, "center", &[width.unwrap_or(Value::from(80))])
}

fn wordcount(text: &str) -> usize {
    let words = text.split(|character: char| !character.is_alphanumeric() && character != '_');
    words.filter(|word| !word.is_empty()).count()
}
