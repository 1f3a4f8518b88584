//! A server without a tokenizer takes and returns token ids, and refuses whatever needs text.

use inferrum_text::{Fields, RequestError};
use serde_json::Value;

use crate::model::TextProcessor;
use crate::route::Route;

/// `param` is the field that cannot do without a tokenizer.
pub fn require_text(param: &str, processor: &TextProcessor) -> Result<(), RequestError> {
    if processor.tokenizer.has_text() {
        return Ok(());
    }
    let problem = "needs a tokenizer, and this model has no tokenizer.json; send a list of token \
        ids as the prompt of /v1/completions";
    Err(RequestError::invalid(param, problem))
}

/// Without a tokenizer, refuses the fields that need one, and makes `return_token_ids` the default.
pub fn adapt(
    route: Route,
    fields: &mut Fields,
    processor: &TextProcessor,
) -> Result<(), RequestError> {
    if processor.tokenizer.has_text() {
        return Ok(());
    }
    let field = |name| fields.rest.get(name).unwrap_or(&Value::Null);
    let format = &field("response_format")["type"];
    let needs_text = [
        ("messages", route == Route::Chat),
        ("prompt", holds_text(field("prompt"))),
        ("stop", holds_text(field("stop"))),
        ("response_format", !format.is_null() && format != "text"),
    ];
    if let Some((param, _)) = needs_text.into_iter().find(|&(_, is_needed)| is_needed) {
        return require_text(param, processor);
    }
    if field("return_token_ids").is_null() {
        fields.rest.insert("return_token_ids".to_owned(), true.into());
    }
    Ok(())
}

fn holds_text(value: &Value) -> bool {
    value.is_string() || value.as_array().is_some_and(|list| list.iter().any(Value::is_string))
}
