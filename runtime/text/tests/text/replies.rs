//! Examples of what models write, well and badly, and what a client gets.

use std::collections::HashSet;

use inferrum_engine::Finish;
use inferrum_text::ReplyParser;
use serde_json::json;

use crate::support::{Model, Reply, with_tools};

const A: &str = r#"{"a": 1}"#;

#[track_caller]
fn check(format: &str, cases: &[(&str, Reply)]) {
    let model = Model::of(format);
    for (text, wanted) in cases {
        assert_eq!(&model.reply(&with_tools(json!({})), text), wanted, "{text}");
    }
}

fn calls(calls: &[(&str, &str)]) -> Reply {
    Reply::new("", "", calls)
}

fn unchanged(text: &str) -> (&str, Reply) {
    (text, Reply::new("", text, &[]))
}

#[test]
fn hermes() {
    check(
        "hermes",
        &[
            (
                "<think>\nHm.\n\nSo.\n</think>\n\nWait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n\
             </tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>\n",
                Reply::new("Hm.\n\nSo.", "Wait.", &[("f", A), ("g", "{}")]),
            ),
            (r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>"#, calls(&[("f", A)])),
            (r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#, calls(&[("f", A)])),
            (r#"<tool_call>{"name": "f"}</tool_call>Done"#, Reply::new("", "Done", &[("f", "{}")])),
            (
                r#"<tool_call>{"name": "f", "arguments": {"a": "\"}</tool_call><think>"}}</tool_call>"#,
                calls(&[("f", r#"{"a": "\"}</tool_call><think>"}"#)]),
            ),
            (r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, calls(&[("f", A)])),
            (r#"<tool_call>{"name": "f", "arguments": {"a": "#, calls(&[("f", r#"{"a": "#)])),
            (
                r#"<tool_call>{"name": "f", "arguments": {}, "b": 2}</tool_call>"#,
                Reply::new("", r#", "b": 2}"#, &[("f", "{}")]),
            ),
            (
                r#"<think><tool_call>{"name": "f"}</tool_call>"#,
                Reply::new(r#"<tool_call>{"name": "f"}</tool_call>"#, "", &[]),
            ),
            unchanged(r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
            unchanged(r#"<tool_call>{"name": "f", "b": 2}</tool_call>"#),
            unchanged(r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
            unchanged(
                "<tool_call>{name: f}</tool_call> <tool_call>f(1)</tool_call> <tool_call>{\"na",
            ),
            unchanged(" \n Use <think> and </think>, or <tool_call> \n<tool_ca"),
            unchanged(r#"{"name": "f", "arguments": {}}"#),
        ],
    );
}

#[test]
fn llama3() {
    check(
        "llama3",
        &[
            (r#" {"name": "f", "parameters": {"a": 1}}"#, calls(&[("f", A)])),
            (
                r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}; {"name": "g"}"#,
                calls(&[("f", A), ("g", "{}")]),
            ),
            ("<|python_tag|>print(1)", Reply::new("", "print(1)", &[])),
            unchanged(r#"{"name": "Ada", "parameters": {"a": 1}}"#),
            unchanged(r#"Write {"name": "f", "parameters": {}}"#),
            unchanged("<think>This model has no such tag.</think>"),
        ],
    );
}

#[test]
fn mistral_and_granite() {
    let list = r#"[{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}, {"name": "g"}]"#;
    let both = [("f", A), ("g", "{}")];
    check(
        "mistral",
        &[
            (&format!("[TOOL_CALLS] {list}"), calls(&both)),
            (&format!("So:[TOOL_CALLS]{list} Done."), Reply::new("", "So: Done.", &both)),
            ("[TOOL_CALLS][1, 2]", Reply::new("", "[1, 2]", &[])),
            unchanged(list),
        ],
    );
    check(
        "mistral-named",
        &[
            (
                r#"[THINK]Hm[/THINK][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS] {}"#,
                Reply::new("Hm", "", &both),
            ),
            ("[TOOL_CALLS]h[ARGS]{}", Reply::new("", "h{}", &[])),
            ("[TOOL_CALLS]f[ARGS]1, or not", Reply::new("", "f1, or not", &[])),
        ],
    );
    check(
        "granite",
        &[
            (&format!("<think>Hm</think><|tool_call|>{list}"), Reply::new("Hm", "", &both)),
            (&format!("<tool_call>{list}"), calls(&both)),
        ],
    );
}

#[test]
fn harmony() {
    let next = "<|end|><|start|>assistant";
    check(
        "harmony",
        &[
            (
                &format!("<|channel|>analysis<|message|>Hm{next}<|channel|>final<|message|>Hi"),
                Reply::new("Hm", "Hi", &[]),
            ),
            (
                &format!(
                    "<|channel|>commentary<|message|>Wait{next}\
                 <|channel|>commentary to=functions.f <|constrain|>json<|message|>{A}"
                ),
                Reply::new("", "Wait", &[("f", A)]),
            ),
            (" to=functions.g<|channel|>analysis code<|message|>{}", calls(&[("g", "{}")])),
            (
                "<|channel|>commentary to=functions.g<|channel|>commentary<|message|>{}",
                calls(&[("g", "{}")]),
            ),
            (
                "<|channel|>commentary to=functions.h json<|message|>{}",
                Reply::new("", "to=functions.h {}", &[]),
            ),
            ("<|channel|>analysis to=python<|message|>1", Reply::new("to=python 1", "", &[])),
            ("<|channel|>analysis<|message|>Hm<|end|><|start|>assis", Reply::new("Hm", "", &[])),
            (
                "<|channel|>analysis<|message|>a<|channel|>final<|message|>b",
                Reply::new("a", "b", &[]),
            ),
            ("<|channel|>final <|constrain|>json<|message|>{}", Reply::new("", "{}", &[])),
            ("<|channel|>final Hi there", Reply::new("", "Hi there", &[])),
            ("Oh<|channel|>final<|message|>Hi", Reply::new("", "Oh\nHi", &[])),
            unchanged("assistant without a header"),
            unchanged(&"No header at all. ".repeat(50)),
        ],
    );
}

#[test]
fn a_special_token_spelt_in_other_tokens_marks_nothing() {
    let model = Model::of("harmony");
    let tokens =
        ["<|channel|>final<|message|><|en", "d|>a"].map(|text| model.encode(text)).concat();
    assert_eq!(Reply::read(model.prepare(&json!({})).parser, &tokens).content, "<|end|>a");
}

#[test]
fn the_prompt_may_open_or_close_the_think_tag() {
    let model = Model::of("hermes");
    let thinking = |on: bool| json!({"chat_template_kwargs": {"enable_thinking": on}});
    for text in ["Hm\n</think>\n\nHi", "<think>Hm</think>Hi"] {
        assert_eq!(model.reply(&thinking(true), text), Reply::new("Hm", "Hi", &[]));
    }
    assert_eq!(model.reply(&thinking(true), "Cut sh"), Reply::new("Cut sh", "", &[]));
    assert_eq!(model.reply(&thinking(false), "<think>Hi").content, "<think>Hi");
}

#[test]
fn without_tools_a_call_is_text() {
    let (model, text) = (Model::of("hermes"), r#"<tool_call>{"name": "f"}</tool_call>"#);
    assert_eq!(model.reply(&with_tools(json!({"tool_choice": "none"})), text), unchanged(text).1);
}

#[test]
fn a_reply_ends_with_its_first_call_if_it_may_make_only_one() {
    let text = r#"<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "g"}]"#;
    let reply =
        Model::of("granite").reply(&with_tools(json!({"parallel_tool_calls": false})), text);
    assert_eq!(reply, Reply { stopped: true, ..calls(&[("f", A)]) });
}

#[test]
fn arguments_stream_and_each_choice_gets_ids_of_its_familys_form() {
    for (format, text, prefix, length) in [
        ("hermes", r#"<tool_call>{"name": "f", "arguments": {"a"#, "call_", 24),
        ("mistral", r#"[TOOL_CALLS][{"name": "f", "arguments": {"a"#, "", 9),
    ] {
        let model = Model::of(format);
        let parser = model.prepare(&with_tools(json!({}))).parser;
        let ids = [parser.clone(), parser].map(|mut parser| {
            let tokens = model.encode(text).into_iter();
            let deltas: Vec<_> = tokens.map(|token| parser.push(token, None)).collect();
            let deltas: Vec<_> = deltas.iter().flat_map(|delta| delta.calls()).collect();
            let pieces: Vec<_> = deltas.iter().map(|delta| &delta.arguments).collect();
            assert_eq!(pieces, ["{", "\"", "a"]);
            deltas[0].start.clone().unwrap().id
        });
        for random in ids.iter().map(|id| id.strip_prefix(prefix).unwrap()) {
            assert!(random.len() == length && random.chars().all(|c| c.is_ascii_alphanumeric()));
        }
        assert_eq!(HashSet::from(ids).len(), 2);
    }
}

#[test]
fn the_last_token_is_text_unless_it_is_a_stop_token() {
    let model = Model::of("hermes");
    for (finish, wanted) in [(Finish::Length, "a"), (Finish::Stop, "")] {
        let mut parser = ReplyParser::plain(model.tokenizer.clone());
        assert_eq!(parser.push(model.encode("a")[0], Some(finish)).text(), wanted);
    }
}

#[test]
fn stop_strings_count_only_once_min_tokens_have_passed() {
    let model = Model::of("hermes");
    for (min_tokens, wanted) in [(2, "x"), (3, "xab-"), (5, "xab-"), (6, "xab-ab.")] {
        let stops = vec!["ab".to_owned(), "ab-ax".to_owned()];
        let parser = ReplyParser::plain(model.tokenizer.clone()).with_stop_strings(stops);
        let reply = Reply::read(parser.with_min_tokens(min_tokens), &model.encode("xab-ab."));
        assert_eq!(reply.content, wanted, "{min_tokens}");
    }
}
