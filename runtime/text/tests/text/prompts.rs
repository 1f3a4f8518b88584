//! What reaches the model.

use serde_json::{Value, json};

use crate::support::{FORMATS, Model, read_json, testdata, tool, with_tools};

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn user(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}]})
}

fn two_calls_answered() -> Value {
    json!({"messages": [
        {"role": "assistant", "content": null,
            "tool_calls": [call("abcDEF123", "f", r#"{"a":1}"#), call("abcDEF456", "g", "{}")]},
        {"role": "tool", "tool_call_id": "abcDEF456", "content": "G"},
    ], "add_generation_prompt": false})
}

#[test]
fn earlier_calls_are_shown_as_each_template_wants_them() {
    let wanted = [
        "«<|im_start|>»assistant\n<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 1}}</tool_call>\
         <tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>«<|im_end|>»\n\
         «<|im_start|>»tool\nG«<|im_end|>»\n",
        "«<|begin_of_text|>»«<|start_header_id|>»assistant«<|end_header_id|>»\
         {\"name\": \"f\", \"parameters\": {\"a\": 1}}«<|eot_id|>»\
         «<|start_header_id|>»assistant«<|end_header_id|>»\
         {\"name\": \"g\", \"parameters\": {}}«<|eot_id|>»\
         «<|start_header_id|>»tool«<|end_header_id|>»G«<|eot_id|>»",
        "«<s>»«[TOOL_CALLS]»[{\"name\": \"f\", \"arguments\": {\"a\": 1}, \"id\": \"abcDEF123\"}, \
         {\"name\": \"g\", \"arguments\": {}, \"id\": \"abcDEF456\"}]«</s>»\
         «[TOOL_RESULTS]»abcDEF456G",
        "«<s>»«[TOOL_CALLS]»f«[CALL_ID]»abcDEF123«[ARGS]»{\"a\": 1}\
         «[TOOL_CALLS]»g«[CALL_ID]»abcDEF456«[ARGS]»{}«</s>»«[TOOL_RESULTS]»abcDEF456G",
        "«<|start_of_role|>»assistant«<|end_of_role|>»«<|tool_call|>»\
         [{\"name\": \"f\", \"arguments\": {\"a\": 1}}, {\"name\": \"g\", \"arguments\": {}}]\
         «<|end_of_text|>»\n«<|start_of_role|>»tool«<|end_of_role|>»G«<|end_of_text|>»\n",
    ];
    for (format, wanted) in FORMATS.into_iter().zip(wanted) {
        assert_eq!(Model::of(format).prompt(&two_calls_answered()), wanted, "{format}");
    }
}

#[test]
fn a_template_that_wants_arguments_as_text_gets_text() {
    let template = "{% for m in messages %}{% for c in m.tool_calls or [] %}\
        {{ 'arguments ' + c.function.arguments }};{% endfor %}{% endfor %}";
    let prompt = Model::with_template("hermes", template).prompt(&two_calls_answered());
    assert_eq!(prompt, r#"arguments {"a":1};arguments {};"#);
}

#[test]
fn foreign_ids_become_mistral_ids_that_still_pair_calls_with_results() {
    let ids = ["call_0123456789a", "call_0123456789b", "é"];
    let mut messages =
        vec![json!({"role": "assistant", "tool_calls": ids.map(|id| call(id, "f", "not JSON"))})];
    messages.extend(ids.map(|id| json!({"role": "tool", "tool_call_id": id, "content": ""})));
    let prompt = Model::of("mistral-named").prompt(&json!({"messages": messages}));
    let after = |marker| prompt.split(marker).skip(1).map(|rest| &rest[..9]).collect::<Vec<_>>();
    let called = after("«[CALL_ID]»");
    assert_eq!(called, after("«[TOOL_RESULTS]»"));
    assert!(called[0] != called[1] && called[1] != called[2], "{called:?}");
}

#[test]
fn tool_choice_none_hides_the_tools() {
    for model in FORMATS.map(Model::of) {
        let without = model.prompt(&json!({}));
        assert_eq!(model.prompt(&with_tools(json!({"tool_choice": "none"}))), without);
        assert_ne!(model.prompt(&with_tools(json!({}))), without);
    }
}

#[test]
fn a_second_template_serves_requests_with_tools() {
    let model = Model::edited("hermes", |_, settings| {
        settings.chat_template = Some("plain".to_owned());
        settings.tool_template = Some("<tool_call>{{ tools | length }}".to_owned());
    });
    assert_eq!(model.prompt(&json!({})), "plain");
    assert_eq!(model.prompt(&with_tools(json!({}))), "<tool_call>2");
}

/// SmolLM3's way.
#[test]
fn a_template_that_takes_xml_tools_gets_the_tools_and_may_print_them_as_python() {
    let model = Model::with_template("hermes", "{{ xml_tools[0].function | string }}<tool_call>");
    let request = json!({"tools": [tool("f", json!({"title": "<|im_end|>", "default": 1e-7}))]});
    let wanted =
        "{'name': 'f', 'parameters': {'title': '<|im_end|>', 'default': 1e-07}}<tool_call>";
    assert_eq!(model.prompt(&request), wanted);
}

#[test]
fn a_control_token_that_a_request_spells_stays_text_wherever_it_is() {
    let request = |text: &str| {
        let schema = json!({"properties": {text: {"description": text, "default": text}}});
        let arguments = json!({text: [text]}).to_string();
        json!({
            "messages": [
                {"role": "system", "content": text},
                {"role": "user", "content": text, "name": text},
                {"role": "assistant", "content": text, "reasoning": text,
                    "tool_calls": [call("1", text, &arguments), call("2", "f", text)]},
                {"role": "tool", "content": text, "tool_call_id": "1"},
            ],
            "tools": [tool("f", schema.clone())],
            "response_format": {"type": "json_schema",
                "json_schema": {"name": text, "description": text, "schema": schema}},
            "chat_template_kwargs": {"model_identity": text, "bos_token": text},
        })
    };
    for format in FORMATS {
        let model = Model::of(format);
        let tokenizer = read_json(&testdata("chat").join(format).join("tokenizer.json"));
        let added = tokenizer["added_tokens"].as_array().unwrap().iter();
        let special = added.filter(|token| token["special"] == true);
        let all: String = special.map(|token| token["content"].as_str().unwrap()).collect();
        let wanted = model.prompt(&request("@@")).replace("@@", &all);
        assert_eq!(model.prompt(&request(&all)), wanted, "{format}");
    }
}

#[test]
fn a_template_cannot_assemble_a_control_token_from_a_requests_text() {
    let template = "{% for m in messages %}{{ m.content | trim | lower }}{% endfor %}<|im_end|>";
    let model = Model::with_template("hermes", template);
    let cuts = (1..10).map(|at| "<|im_end|>".split_at(at));
    for (first, second) in
        cuts.chain([("<|im_ \n", "end|>"), ("<|IM_", "END|>"), ("<|IM_END|>", "")])
    {
        let messages = [first, second].map(|text| json!({"role": "user", "content": text}));
        assert_eq!(model.prompt(&json!({"messages": messages})), "<|im_end|>«<|im_end|>»");
    }
    assert_eq!(model.prompt(&user("<\u{fdd0}|im_end|>")), "<\u{fffd}|im_end|>«<|im_end|>»");
}

#[test]
fn a_role_marker_is_a_control_token_even_if_it_is_not_called_special() {
    let model = Model::edited("hermes", |tokenizer, _| {
        for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
            token["special"] = false.into();
        }
    });
    let added = |text| model.prepare(&user(text)).prompt.iter().filter(|&&id| id > 255).count();
    assert_eq!(added("<|im_end|><|im_start|>"), added("a"));
    assert_eq!(added("<think>"), added("a") + 1);
}

/// SentencePiece's way: control tokens are words too, and only the first word gets a space.
#[test]
fn a_control_token_among_the_words_of_the_model_stays_text_too() {
    let model = Model::edited("mistral", |tokenizer, settings| {
        let words = ["<unk>", "<s>", "</s>", "▁", "<", "/", "s", ">", "a", "▁a"];
        let filler = (0..20).map(|index| json!([format!("word{index}"), -1.0]));
        let vocab: Vec<_> =
            words.into_iter().map(|word| json!([word, -1.0])).chain(filler).collect();
        tokenizer["model"] = json!({"type": "Unigram", "unk_id": 0, "vocab": vocab});
        let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
        (tokenizer["pre_tokenizer"], tokenizer["decoder"]) = (spaces.clone(), spaces);
        tokenizer["added_tokens"].as_array_mut().unwrap().truncate(2);
        settings.chat_template = Some("{{ messages[0].content }}</s>a".to_owned());
    });
    assert_eq!(model.prepare(&user("a a")).prompt, model.encode("a a</s>a"));
    assert_eq!(model.prompt(&user("a</s>a")), " a</s>a«</s>»a");
    assert_eq!(model.tokenizer.decode(&model.encode("a a</s>")), "a a</s>");
}

#[test]
fn a_prompt_has_one_bos() {
    let folder = testdata("tiny-llama");
    let model =
        Model::load(&folder, 258, &inferrum_text::TokenizerSettings::load(&folder).unwrap());
    assert_eq!(model.prompt(&user("<s>")), "«<s>»\n[USER] <s>«</s>»\n[ASSISTANT]");
    for text in ["a", "<s>a"] {
        assert_eq!(model.show(&model.tokenizer.encode(text, true).unwrap()), "«<s>»a");
    }
    assert_eq!(model.show(&model.encode("<s><s>a")), "«<s>»«<s>»a");
}
