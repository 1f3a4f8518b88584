//! A reply is a list of items in the model's order, with the stop that ended it.

use inferrum_engine::Finish;
use inferrum_text::{OutputItem, ReplyDelta, ReplyParser, Stop};
use serde_json::json;

use crate::support::{Model, with_tools};

/// The deltas of `text`, joined. Its last token ends it with `finish`, if nothing has before.
fn read(model: &Model, mut parser: ReplyParser, text: &str, finish: Finish) -> ReplyDelta {
    let tokens = model.encode(text);
    let mut whole = ReplyDelta::default();
    for (index, &token) in tokens.iter().enumerate() {
        whole.append(parser.push(token, (index + 1 == tokens.len()).then_some(finish)));
        if whole.stop.is_some() {
            break;
        }
    }
    whole
}

fn describe(reply: &ReplyDelta) -> Vec<String> {
    let describe = |item: &OutputItem| match item {
        OutputItem::Reasoning(text) => format!("reasoning {text}"),
        OutputItem::Text(text) => format!("text {}", text.trim()),
        OutputItem::ToolCall(call) => {
            format!("call {} {} {}", call.index, call.start.as_ref().unwrap().name, call.arguments)
        }
    };
    reply.items.iter().map(describe).collect()
}

fn stopping_at(model: &Model, stops: &[&str]) -> ReplyParser {
    let parser = model.prepare(&with_tools(json!({}))).parser;
    parser.with_stop_strings(stops.iter().map(|&stop| stop.to_owned()).collect())
}

const CALL: &str = r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#;

#[test]
fn items_come_in_the_order_in_which_they_were_written() {
    let model = Model::of("hermes");
    let text = format!("<think>hm</think>One{CALL}Two{CALL}{CALL}<|im_end|>");
    let reply = read(&model, stopping_at(&model, &[]), &text, Finish::Stop);
    let call = |index| format!(r#"call {index} f {{"a": 1}}"#);
    assert_eq!(
        describe(&reply),
        ["reasoning hm", "text One", &call(0), "text Two", &call(1), &call(2)]
    );

    let model = Model::of("harmony");
    let messages = [("commentary", "One"), ("analysis", "hm"), ("final", "Two")];
    let messages = messages.map(|(channel, text)| format!("<|channel|>{channel}<|message|>{text}"));
    let text = messages.join("<|end|><|start|>assistant");
    let reply = read(&model, stopping_at(&model, &[]), &text, Finish::Length);
    assert_eq!(describe(&reply), ["text One", "reasoning hm", "text Two"]);
}

#[test]
fn a_reply_says_which_stop_ended_it() {
    let model = Model::of("hermes");
    let stop =
        |text: &str, finish| read(&model, stopping_at(&model, &["xy", "bc"]), text, finish).stop;
    assert_eq!(stop("abcxy.", Finish::Length), Some(Stop::String("bc".to_owned())));
    assert_eq!(stop("ab!", Finish::Stop), Some(Stop::Token(model.encode("!")[0])));
    assert_eq!(stop("ab!", Finish::Length), None);
    let one_call = model.prepare(&with_tools(json!({"parallel_tool_calls": false}))).parser;
    let reply = read(&model, one_call, &CALL.repeat(2), Finish::Length);
    assert_eq!(reply.stop, Some(Stop::CallLimit));
}

#[test]
fn a_stop_string_may_spell_special_tokens() {
    let model = Model::of("hermes");
    let text = "a<|im_end|>\n<|im_start|>use b\n<|im_start|>user c";
    for (stop, wanted, is_met) in [
        ("<|im_end|>", "a", true),
        ("<|im_start|>", "a\n", true),
        ("\n<|im_start|>", "a", true),
        ("<|im_end|>\n<|im_start|>", "a", true),
        ("<|im_start|>user", "a\nuse b\n", true),
        ("<|im_start|>system", "a\nuse b\nuser c", false),
        // No reply's text has a part of a special token.
        ("im_end", "a\nuse b\nuser c", false),
    ] {
        let plain = ReplyParser::plain(model.tokenizer.clone());
        for parser in [plain.with_stop_strings(vec![stop.to_owned()]), stopping_at(&model, &[stop])]
        {
            let reply = read(&model, parser, text, Finish::Length);
            assert_eq!(reply.text(), wanted, "{stop}");
            assert_eq!(reply.stop, is_met.then(|| Stop::String(stop.to_owned())));
        }
    }
}

#[test]
fn a_special_token_in_a_stop_string_leaves_no_trace_where_it_does_not_stop() {
    let model = Model::of("hermes");
    let call = CALL.replace(r#""a""#, r#""a<|im_start|>""#);
    let text = format!("<think>h<|im_start|>m</think>{call}");
    let reply = read(&model, stopping_at(&model, &["<|im_start|>"]), &text, Finish::Length);
    assert_eq!(describe(&reply), ["reasoning hm", r#"call 0 f {"a": 1}"#]);

    let early = stopping_at(&model, &["<|im_start|>"]).with_min_tokens(2);
    assert_eq!(read(&model, early, "a<|im_start|>b<|im_start|>c", Finish::Length).text(), "ab");
}

/// Clients send one list of stops to every model, and Phi's `<|end|>` is also harmony's.
#[test]
fn a_special_token_that_marks_the_structure_of_a_reply_is_no_stop() {
    let model = Model::of("harmony");
    let text =
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Hi";
    let reply = read(&model, stopping_at(&model, &["<|end|>"]), text, Finish::Length);
    assert_eq!(describe(&reply), ["reasoning hm", "text Hi"]);
}
