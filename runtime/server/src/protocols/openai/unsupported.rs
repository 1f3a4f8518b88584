//! Fields of other servers that would change the answer, and so cannot be ignored.

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::protocols::json::Body;

/// Many clients send these fields with a value that changes nothing, which is accepted. A route takes
/// the fields that it does support before it calls this. `n` is the number of choices.
pub fn refuse(body: &Body, n: usize) -> Result<(), ApiError> {
    // Each field is listed with its values that change nothing.
    for (name, neutral) in [
        ("best_of", json!([1, n])),
        ("echo", json!([false])),
        ("suffix", json!([""])),
        ("prompt_logprobs", json!([])),
        ("prompt_embeds", json!([])),
        ("structured_outputs", json!([{}])),
        ("structural_tag", json!([])),
        ("logits_processors", json!([[]])),
        ("cache_salt", json!([])),
        ("priority", json!([0])),
        ("kv_transfer_params", json!([{}])),
        ("include_reasoning", json!([true])),
        ("return_tokens_as_token_ids", json!([false])),
        ("guided_json", json!([])),
        ("guided_choice", json!([])),
        ("guided_regex", json!([])),
        ("guided_grammar", json!([])),
        ("allowed_token_ids", json!([])),
        ("chat_template", json!([])),
        ("documents", json!([[]])),
        ("bad_words", json!([[]])),
        ("add_special_tokens", json!([false])),
        ("tools", json!([[]])),
        ("functions", json!([[]])),
        ("function_call", json!(["none", "auto"])),
        ("tool_choice", json!(["none", "auto"])),
        ("continue_final_message", json!([false])),
        ("include_stop_str_in_output", json!([false])),
        ("skip_special_tokens", json!([true])),
        ("truncate_prompt_tokens", json!([])),
        ("use_beam_search", json!([false])),
        ("modalities", json!([["text"]])),
        ("audio", json!([])),
        ("web_search_options", json!([])),
    ] {
        let Some(value) = body.get(name) else { continue };
        let same =
            |other: &Value| value == other || value.is_number() && value.as_f64() == other.as_f64();
        if !neutral.as_array().is_some_and(|neutral| neutral.iter().any(same)) {
            return Err(ApiError::invalid(name, "is not supported; leave it out"));
        }
    }
    Ok(())
}
