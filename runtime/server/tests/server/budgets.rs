//! When a budget runs out, its largest holder pays.

use std::io::Read;
use std::net::{Shutdown, TcpStream};

use serde_json::{Map, Value, json};

use crate::support::{
    CHAT, COMPLETIONS, LONG_TOKEN, Server, Wire, eventually, inferrum, long_reply,
    long_token_model, with,
};

fn with_max_unread_bytes(size: &str) -> Server {
    let model = long_token_model();
    let server = Server::spawn(
        inferrum().arg("serve").arg(model.path()).env("INFERRUM_MAX_UNREAD_BYTES", size),
    );
    server.wait_until_ready();
    server
}

#[test]
fn a_stream_that_is_never_read_is_cut_off_and_fails_no_other_reply() {
    let server = with_max_unread_bytes("1Mi");
    let stream =
        json!({"stream": true, "n": 32, "max_tokens": 400, "logprobs": true, "top_logprobs": 20});
    let mut unread = server.send_and_hold(CHAT, &with(&Server::endless(), stream));
    let whole =
        json!({"prompt": "Hi", "n": 4, "max_tokens": 40, "ignore_eos": true, "logprobs": 20});
    let mut replies = 0;
    eventually("it is cut off", || {
        server.reply(COMPLETIONS, &whole);
        replies += 1;
        server.counted("aborted") + server.counted("rejected") == 1
    });
    // It is told why if its socket still had room for that, and is otherwise disconnected.
    unread.shutdown(Shutdown::Write).unwrap();
    let mut received = Vec::new();
    _ = unread.read_to_end(&mut received);
    let received = String::from_utf8_lossy(&received);
    let was_told = received.contains("--max-unread-bytes") && received.ends_with("\r\n0\r\n\r\n");
    let counted = ["success", "rejected", "error"].map(|one| server.counted(one));
    assert_eq!(counted, [replies, usize::from(was_told), 0]);
}

#[test]
fn unread_whole_replies_stay_within_the_budget_and_a_smaller_one_displaces_the_largest() {
    for path in [COMPLETIONS, "/detokenize"] {
        let server = with_max_unread_bytes("16Mi");
        let hold = |mib| {
            let mut connection = server.send_and_hold(path, &long_reply(mib));
            (connection.answer_head(), connection)
        };
        let (largest_head, mut largest) = hold(8);
        let (second_head, mut second) = hold(7);
        assert_eq!([largest_head.status, second_head.status], [200, 200], "{path}");
        let (status, refusal) = server.post(path, &long_reply(9));
        assert!(
            status == 429 && refusal["error"]["message"].to_string().contains("--max-unread-bytes")
        );

        server.reply(path, &long_reply(2));
        assert!(received(&mut largest) < 8 << 20, "{path}");
        assert!(second.answer_body(second_head).body.len() > 7 << 20, "{path}");
        if path == COMPLETIONS {
            let outcomes = ["success", "rejected", "aborted"];
            eventually("all are counted", || outcomes.map(|one| server.counted(one)) == [2, 1, 1]);
        }
    }
}

/// The bytes that come until the server closes the connection.
fn received(connection: &mut TcpStream) -> u64 {
    std::io::copy(connection, &mut std::io::sink()).unwrap()
}

#[test]
fn in_a_full_queue_the_request_with_the_most_choices_makes_room_for_a_smaller_one() {
    let server = Server::tiny(&["--max-num-seqs=1", "--max-queued-requests=8"]);
    let running = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    let choices = |n: u32| json!({"prompt": "Hi", "max_tokens": 1, "n": n});
    let mut streamed = server.stream(COMPLETIONS, &choices(5));
    let mut whole = server.send_and_hold(COMPLETIONS, &choices(3));
    server.wait_for_requests(1, 8);

    let mut smaller = vec![server.send_and_hold(COMPLETIONS, &choices(2))];
    assert_eq!(streamed.next().unwrap()["error"]["type"], "rate_limit_error");
    server.wait_for_requests(1, 5);
    smaller.extend([2, 2].map(|n| server.send_and_hold(COMPLETIONS, &choices(n))));
    assert_eq!(whole.answer().status, 429);

    drop(running);
    assert!(smaller.iter_mut().all(|connection| connection.answer().status == 200));
    assert_eq!(["success", "rejected", "error"].map(|one| server.counted(one)), [3, 2, 0]);
}

fn with_schema(schema: &Value, changes: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    with(&json!({"prompt": "Hi", "max_tokens": 4, "response_format": format}), changes)
}

/// An array that no reply completes, of objects with this many properties.
fn endless_array(properties: usize) -> Value {
    let property = |index| (format!("property {index}"), json!({"type": "boolean"}));
    let properties: Map<_, _> = (0..properties).map(property).collect();
    let items = json!({"type": "object", "properties": properties, "additionalProperties": false});
    json!({"type": "array", "items": items, "minItems": 5000})
}

#[test]
fn the_largest_grammar_makes_room_for_smaller_ones() {
    let server = Server::tiny(&["--max-grammar-bytes=4Mi"]);
    let endless = json!({"max_tokens": Server::endless()["max_tokens"]});
    let hold = |properties| {
        let request = with_schema(&endless_array(properties), endless.clone());
        server.send_and_hold(COMPLETIONS, &request)
    };
    let mut large = hold(600);
    server.wait_for_requests(1, 0);

    let mut smaller = Vec::new();
    while server.counted("rejected") == 0 {
        assert!(smaller.len() < 50, "the budget never runs out");
        smaller.push(hold(100));
        eventually("it runs, or another has ended", || {
            let running = server.metric("vllm:num_requests_running", &[]);
            running > smaller.len() as f64 || server.counted("rejected") > 0
        });
    }
    let refusal = large.answer();
    assert!(refusal.status == 429 && refusal.body.contains("--max-grammar-bytes"), "{refusal:?}");
    server.wait_for_requests(smaller.len() as u32, 0);
    assert_eq!(["rejected", "error"].map(|one| server.counted(one)), [1, 0]);
}

#[test]
fn a_token_too_long_for_the_grammars_trie_is_in_no_mask() {
    let server = with_max_unread_bytes("16Mi");
    let bias = json!({"logit_bias": {LONG_TOKEN.to_string(): 100}, "return_token_ids": true});
    let reply = server.reply(COMPLETIONS, &with_schema(&json!({"type": "string"}), bias));
    let tokens = reply["choices"][0]["token_ids"].as_array().unwrap();
    assert!(tokens.len() > 1 && !tokens.contains(&json!(LONG_TOKEN)), "{reply}");
}
