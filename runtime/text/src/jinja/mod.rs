//! Jinja as `transformers` runs it: MiniJinja, with Python's behaviour where the two differ, and
//! with limits, since a template is a program from the model's author.

mod compile;
mod filters;
mod limits;
mod methods;
mod repr;
mod tojson;

use std::fmt::Write;

use anyhow::Result;
use minijinja::machinery::{eval, make_string_output};
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, Value};
use serde_json::Map;

use self::compile::Program;
pub use self::tojson::spaced;

/// The variable that holds how many bytes a rendering may print. No template can spell its name.
const MAX_PRINTED: &str = "max printed bytes";

pub struct Template {
    environment: Environment<'static>,
    program: Program,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_debug(false);
        environment.set_formatter(print);
        environment.set_unknown_method_callback(methods::call);
        environment.add_filter("tojson", tojson::tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        filters::add_to(&mut environment);
        limits::add_to(&mut environment);
        Ok(Self { environment, program: Program::compile(source)? })
    }

    /// Fails with [`ErrorKind::WriteFailure`] if the text has more than `max_bytes`.
    pub fn render(
        &self,
        mut variables: Map<String, serde_json::Value>,
        max_bytes: usize,
    ) -> Result<String, Error> {
        // What a macro prints is printed again by its caller, so this count needs a margin.
        let max_printed = max_bytes.saturating_add(limits::MAX_VALUE_BYTES);
        variables.insert(MAX_PRINTED.to_owned(), max_printed.into());
        let Program { instructions, blocks } = &self.program;
        let mut text = String::new();
        eval(
            &self.environment,
            instructions,
            Serde(&variables).into(),
            blocks,
            &mut make_string_output(&mut text),
            AutoEscape::None,
        )?;
        if text.len() > max_bytes { Err(ErrorKind::WriteFailure.into()) } else { Ok(text) }
    }
}

/// The bytes that a rendering may still print.
struct Room(usize);

/// Writes the value of a `{{ }}`.
fn print(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    let text = repr::str(state, value)?;
    let max_printed = state.lookup(MAX_PRINTED).and_then(|bytes| bytes.as_usize());
    let Room(room) = state.get_or_insert_extension(Room(max_printed.unwrap_or(usize::MAX)));
    *room = room.checked_sub(text.len()).ok_or(ErrorKind::WriteFailure)?;
    Ok(output.write_str(&text)?)
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    match write!(text, "{}", chrono::Local::now().format(format)) {
        Ok(()) => Ok(text),
        Err(_) => raise_exception(format!("{format:?} is no time format")),
    }
}
