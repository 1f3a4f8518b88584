//! A bad request gets an error that names the field.

use serde_json::{Value, json};

use crate::support::{MAX_LEN, Model, tool, with_tools};

fn message(message: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}, message]})
}

fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

#[test]
fn each_fault_names_its_field() {
    let named = |name: &str| json!({"type": "function", "function": {"name": name}});
    let calling = |call: Value| message(json!({"role": "assistant", "tool_calls": [call]}));
    let many: Vec<_> = (0..513).map(|index| named(&format!("f{index}"))).collect();
    let impossible = json!({"properties": {"a": false}, "required": ["a"]});
    const SCHEMA: &str = "response_format.json_schema.schema";
    for model in ["hermes", "harmony"].map(Model::of) {
        for (request, param, says) in [
            (json!({"messages": null}), "messages", "at least one"),
            (json!({"messages": "Hi"}), "messages", "list"),
            (message(json!(1)), "messages[1]", "object"),
            (message(json!({"role": "king", "content": ""})), "messages[1].role", "developer"),
            (message(json!({"role": "user", "content": null})), "messages[1].content", "string"),
            (
                message(json!({"role": "user", "content": [{"type": "image_url"}]})),
                "messages[1].content[0].type",
                "\"image_url\", and only text is served",
            ),
            (
                message(json!({"role": "user", "content": "", "tool_calls": [named("f")]})),
                "messages[1].tool_calls",
                "assistant",
            ),
            (
                calling(json!({"function": {}})),
                "messages[1].tool_calls[0].function.name",
                "required",
            ),
            (
                calling(json!({"function": {"name": "f", "arguments": 1}})),
                "messages[1].tool_calls[0].function.arguments",
                "JSON",
            ),
            (json!({"tools": [{"type": "custom"}]}), "tools[0].type", "custom"),
            (json!({"tools": [named("a \"b")]}), "tools[0].function.name", "letters"),
            (json!({"tools": [named("f"), named("f")]}), "tools[1].function.name", "earlier"),
            (json!({"tools": many}), "tools", "512 entries, not 513"),
            (
                json!({"tools": [tool("f", json!({"type": "string"}))]}),
                "tools[0].function.parameters",
                "object",
            ),
            (
                json!({"tools": [named("f"), tool("g", impossible.clone())], "tool_choice": "required"}),
                "tools[1].function.parameters",
                "cannot be enforced",
            ),
            (json!({"tool_choice": "required"}), "tool_choice", "no tools"),
            (with_tools(json!({"tool_choice": "any"})), "tool_choice", "none, auto"),
            (with_tools(json!({"tool_choice": named("h")})), "tool_choice.function.name", "\"h\""),
            (with_tools(json!({"parallel_tool_calls": 1})), "parallel_tool_calls", "true"),
            (json!({"response_format": {"type": "xml"}}), "response_format.type", "json_schema"),
            (
                json!({"response_format": {"type": "json_schema"}}),
                "response_format.json_schema",
                "required",
            ),
            (schema(json!(null)), SCHEMA, "required"),
            (schema(json!({"type": "integr"})), SCHEMA, "integr"),
            (schema(json!({"type": "array", "uniqueItems": true})), SCHEMA, "#/uniqueItems"),
            (schema(json!({"type": "string", "pattern": "("})), SCHEMA, "unclosed group"),
            (schema(json!({"oneOf": [{"minimum": 1}, {"maximum": 2}]})), SCHEMA, "use anyOf"),
            (schema(json!({"$ref": "#/$defs/missing"})), SCHEMA, "missing"),
            (schema(json!({"pattern": "(?i)".repeat(65)})), SCHEMA, "4160 bytes of patterns"),
            (schema(json!({"$ref": "other.json"})), SCHEMA, "other.json"),
            (schema(json!({"title": "a".repeat(128 << 10)})), SCHEMA, "the limit is 131072"),
            (json!({"chat_template_kwargs": []}), "chat_template_kwargs", "object"),
        ] {
            let error = model.refusal(&request);
            assert!(error.param == param && error.problem.contains(says), "{param}: {error}");
            assert!(!error.too_long);
        }
    }
}

#[test]
fn a_part_that_is_not_text_is_refused_in_any_message() {
    let model = Model::of("hermes");
    for kind in ["image_url", "image", "input_audio", "video_url", "file"] {
        for role in ["system", "user", "assistant", "tool"] {
            let parts = json!([{"type": "text", "text": "a"}, {"type": kind, kind: {}}]);
            let error = model.refusal(&message(json!({"role": role, "content": parts})));
            assert_eq!(error.param, "messages[1].content[1].type");
            assert_eq!(error.problem, format!("is {kind:?}, and only text is served"));
        }
    }
}

#[test]
fn harmony_has_refusals_of_its_own() {
    let model = Model::of("harmony");
    assert_eq!(model.refusal(&json!({"reasoning_effort": "max"})).param, "reasoning_effort");
    let result = message(json!({"role": "tool", "tool_call_id": "1", "content": ""}));
    assert_eq!(model.refusal(&result).param, "messages[1].tool_call_id");
}

#[test]
fn tools_need_a_template_with_a_known_format() {
    for template in ["{{ messages }}", "{{ tools }}", "{{ tools }}<tool_call><function=f>"] {
        let model = Model::with_template("hermes", template);
        let error = model.refusal(&with_tools(json!({})));
        assert!(error.param == "tools" && error.problem.contains("Hermes"), "{error}");
        model.prepare(&with_tools(json!({"tool_choice": "none"})));
    }
}

#[test]
fn a_prompt_far_beyond_the_context_is_too_long() {
    let long = message(json!({"role": "user", "content": "a".repeat(MAX_LEN * 20)}));
    let verbose = "{% for i in range(99999) %}{{ 'a' * 1000000 }}{% endfor %}";
    let numbers = vec![0; MAX_LEN * 4];
    let call = json!({"function": {"name": "f", "arguments": json!(numbers).to_string()}});
    let long_call = message(json!({"role": "assistant", "tool_calls": [call]}));
    let deep = (0..100).fold(json!(numbers), |inner, _| Value::Array(vec![inner]));
    let deep = json!({"chat_template_kwargs": {"deep": deep}});
    for (model, request) in [
        // These two templates print next to nothing, so the refusal has to come before that.
        (Model::with_template("hermes", "a"), &long_call),
        (Model::with_template("hermes", "{{ deep | tojson(indent=4) | length }}"), &deep),
        (Model::of("hermes"), &long),
        (Model::of("harmony"), &long),
        (Model::with_template("hermes", verbose), &json!({})),
    ] {
        let error = model.refusal(request);
        assert!(error.too_long && error.problem.contains(&MAX_LEN.to_string()), "{error}");
    }
}

/// Without the limits, or on a thread's usual stack, some of these would end the process.
#[test]
fn a_schema_at_each_limit_compiles_and_one_beyond_it_is_refused() {
    fn named(count: usize, entry: impl Fn(usize) -> (String, Value)) -> Value {
        (0..count).map(entry).collect()
    }
    let properties = |count| json!({"properties": named(count, |at| (at.to_string(), json!({})))});
    let required =
        |count| json!({"required": Value::from_iter((0..count).map(|at| format!("{at}")))});
    let objects = |count: usize| {
        let link = |at| json!({"$ref": format!("#/$defs/{at}")});
        let entry = |at| if at + 3 < count { link(at + 1) } else { json!({"type": "object"}) };
        json!({"$ref": "#/$defs/0", "$defs": named(count - 2, |at| (at.to_string(), entry(at)))})
    };
    let pattern_properties =
        |count| json!({"patternProperties": named(count, |at| (format!("^{at}x"), json!({})))});
    let pattern = |count| json!({"pattern": "a".repeat(count)});
    let model = Model::of("hermes");
    for (make, limit, unit) in [
        (&properties as &dyn Fn(usize) -> Value, 2000, "properties"),
        (&required, 2000, "required properties"),
        (&objects, 4000, "objects"),
        (&pattern_properties, 32, "pattern properties"),
        (&pattern, 4096, "bytes of patterns"),
    ] {
        let mut grammar = model.grammar(&schema(make(limit)));
        for token in model.encode("{\"") {
            grammar.accept(token).and_then(|()| grammar.mask()).unwrap();
        }
        let error = model.refusal(&schema(make(limit + 1)));
        let says = format!("{} {unit}, and the limit is {limit}", limit + 1);
        assert!(error.problem.ends_with(&says), "{error}");
    }
}

#[test]
fn a_schema_that_no_reply_can_begin_is_refused_in_plain_words() {
    let error = Model::of("llama3").refusal(&schema(json!({"$ref": "#"})));
    assert!(error.problem.ends_with("no value fits it"), "{error}");
}
