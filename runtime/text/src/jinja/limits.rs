//! What one rendering may spend.
//!
//! Fuel pays for what a template does and allocates. But a list of a list of a list, or one that
//! holds another twice, is cheap to build, and would overflow the stack or fill the memory when it
//! is printed, compared or dropped. So each container is measured as it is built.

use std::borrow::Cow;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// A unit buys an instruction, or 64 bytes of memory.
const FUEL: u64 = 5_000_000;
/// Of one value, in which a part that occurs twice counts twice.
pub const MAX_VALUE_BYTES: usize = 32 << 20;
/// What a value counts as, beside its text.
const BYTES_PER_ITEM: usize = 32;
/// Measuring this many items costs one unit of fuel.
const ITEMS_PER_FUEL: usize = 16;
/// A request's JSON nests up to 128 deep.
const MAX_DEPTH: usize = 200;

// The compiler inserts calls of these. No template can spell their names.
pub const IS_CONTAINER: &str = "is-container";
pub const CHECK_SIZE: &str = "check-size";
pub const CHECK_STORABLE: &str = "check-storable";

pub fn add_to(environment: &mut Environment) {
    environment.set_fuel(Some(FUEL));
    environment.add_test(IS_CONTAINER, is_container);
    environment.add_filter(CHECK_SIZE, check_size);
    environment.add_test(CHECK_STORABLE, |value: &Value| check_storable(value).map(|()| true));
}

/// To be called before a text of this size is made.
pub fn check_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_VALUE_BYTES {
        return Err(refusal(format!("it builds a value of over {} MiB", MAX_VALUE_BYTES >> 20)));
    }
    Ok(())
}

pub fn is_container(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable)
}

fn check_size(state: &State, value: &Value) -> Result<Value, Error> {
    let mut size = Size::default();
    size.add(value, 0)?;
    state.consume_fuel((size.items / ITEMS_PER_FUEL) as u64)?;
    // A lazy iterator holds on to its source, in a chain whose length cannot be seen.
    match value.kind() {
        ValueKind::Iterable => Ok(value.try_iter()?.collect()),
        _ => Ok(value.clone()),
    }
}

/// A namespace or a loop changes after it is stored, so what holds it could grow unmeasured.
fn check_storable(value: &Value) -> Result<(), Error> {
    // MiniJinja does not export these two types.
    let name = value.as_object().map_or("", |object| object.type_name());
    if name.ends_with("::Namespace") || name.ends_with("::Loop") {
        return Err(refusal("it stores a namespace or a loop inside another value"));
    }
    Ok(())
}

#[derive(Default)]
struct Size {
    items: usize,
    text_bytes: usize,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += 1;
        self.text_bytes += value.as_str().map_or(0, str::len);
        check_bytes(self.items * BYTES_PER_ITEM + self.text_bytes)?;
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth > MAX_DEPTH {
            return Err(refusal(format!("it nests values more than {MAX_DEPTH} deep")));
        }
        if depth > 0 {
            check_storable(value)?;
        }
        if value.kind() == ValueKind::Map {
            for (key, item) in object.try_iter_pairs().into_iter().flatten() {
                self.add(&key, depth + 1)?;
                self.add(&item, depth + 1)?;
            }
        } else {
            for item in object.try_iter().into_iter().flatten() {
                self.add(&item, depth + 1)?;
            }
        }
        Ok(())
    }
}

pub fn refusal(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
