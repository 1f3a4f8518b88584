//! The other ways in which clients write a request, which must keep meaning the same.

use serde_json::{Value, json};

use super::support::{MAX_LEN, chat, choices, function, processor, valid_with};
use crate::route::Route;

#[test]
fn null_means_absent_and_other_spellings_give_the_same_prompt() {
    let call =
        |arguments| json!({"id": "123456789", "function": {"name": "f", "arguments": arguments}});
    let plain = json!({"tools": [function(json!({"name": "f"}))], "messages": [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "no"},
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": vec![call(json!("{}")); 3]},
    ]});
    let nulls = json!({"name": "f", "description": null, "parameters": null, "strict": null});
    let parts =
        json!([{"type": "text", "text": "a", "refusal": 1}, {"type": "refusal", "refusal": "b"}]);
    let other = json!({
        "messages": [
            {"role": "developer", "content": parts, "name": null, "tool_call_id": null},
            {"role": {"assistant": null}, "content": null, "refusal": "no", "tool_calls": [],
                "function_call": null, "reasoning": null, "audio": null},
            {"role": "assistant", "content": null, "reasoning": "hm",
                "tool_calls": ([json!({}), json!(" "), Value::Null].map(call))},
        ],
        "tools": [{"type": null, "function": nulls}], "tool_choice": null,
        "parallel_tool_calls": null, "response_format": {"type": "text", "json_schema": 1},
        "reasoning_effort": null, "chat_template_kwargs": {"enable_thinking": null},
        "add_generation_prompt": null,
    });
    for format in ["hermes", "llama3", "mistral", "mistral-named", "granite", "harmony"] {
        let processor = processor(format, MAX_LEN);
        let [plain, other] = [&plain, &other].map(|it| chat(it, &processor).unwrap().prompt);
        assert_eq!(other, plain, "{format}");
    }
}

#[test]
fn a_tool_reaches_the_template_with_its_own_fields_in_their_own_order() {
    let processor = processor("hermes", MAX_LEN);
    let tool = function(json!({"x": 1.0, "strict": false, "y": null, "name": "f"}));
    let prompt = chat(&json!({"tools": [tool]}), &processor).unwrap().prompt;
    let prompt = processor.tokenizer.decode(&prompt);
    assert!(prompt.contains(r#"{"x": 1.0, "strict": false, "name": "f"}"#), "{prompt}");
}

#[test]
fn a_body_may_have_a_byte_order_mark_repeated_keys_and_integers_with_a_point() {
    let body = "\u{feff}{\"prompt\": 1, \"n\": \"x\", \"prompt\": [7], \"n\": 2.0, \
        \"max_tokens\": 1e1, \"top_k\": -1.0, \"logprobs\": -0.0, \"temperature\": 1}";
    let choices = choices(Route::Completions, body.as_bytes(), &processor("hermes", MAX_LEN));
    let [first, _] = &choices.unwrap()[..] else { panic!("there are not two choices") };
    assert_eq!((&first.prompt[..], first.max_tokens), (&[7][..], 10));
    assert_eq!((first.sampling.top_k, first.sampling.logprobs), (0, Some(0)));
}

#[test]
fn a_seed_is_any_64_bits() {
    let processor = processor("hermes", MAX_LEN);
    let seed = |seed: Value| chat(&json!({"seed": seed}), &processor).unwrap().sampling.seed;
    assert_eq!(seed(json!(-1)), seed(json!(u64::MAX)));
    assert_eq!(seed(json!(i64::MIN)), seed(json!(1_u64 << 63)));
    assert_ne!(seed(json!(-1)), seed(json!(1)));
}

#[test]
fn a_field_of_the_other_route_may_hold_anything() {
    let processor = processor("hermes", MAX_LEN);
    let of_chat = json!({"messages": 1, "top_logprobs": "x", "parallel_tool_calls": 1, "reasoning_effort": 1});
    for (route, changes) in [(Route::Completions, of_chat), (Route::Chat, json!({"prompt": {}}))] {
        choices(route, &valid_with(&changes), &processor).unwrap();
    }
}
