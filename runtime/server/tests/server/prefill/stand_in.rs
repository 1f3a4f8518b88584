//! Replies that no real pool gives, made from those of one.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use super::faults::falls_back;
use super::*;
use crate::support::{Wire, eventually, small_model, with};

/// A decode worker whose pool is `answer`. That gets each connection, its number, and the real pool's reply.
fn decode_worker_with(
    model: &Path,
    flags: &[&str],
    answer: impl Fn(&mut TcpStream, usize, Vec<u8>) + Send + 'static,
) -> [Server; 2] {
    let (pool, listener) =
        (Server::start(model, &[POOL]), TcpListener::bind("127.0.0.1:0").unwrap());
    let flag = format!("--prefill-url=http://{}", listener.local_addr().unwrap());
    let url = format!("http://{}/prefill", pool.address);
    thread::spawn(move || {
        let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        for (number, mut decode) in listener.incoming().flatten().enumerate() {
            let head = decode.read_through("\r\n\r\n");
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut request = vec![0; length.unwrap().parse().unwrap()];
            decode.read_exact(&mut request).unwrap();
            let reply = agent.post(&url).send(request).unwrap().into_body().read_to_vec().unwrap();
            answer(&mut decode, number, reply);
        }
    });
    [Server::start(model, &[flags, &[&flag]].concat()), pool]
}

fn send(decode: &mut TcpStream, status: &str, body: &[u8]) {
    _ = decode.write_all(&[format!("HTTP/1.1 {status}\r\n\r\n").as_bytes(), body].concat());
}

#[test]
fn the_decode_worker_checks_the_reply_whatever_the_pool_has_accepted() {
    let model = small_model();
    let alone = Server::start(model.path(), &[]);
    type Change = fn(&mut Vec<u8>);
    let changes: [(Change, &str); 5] = [
        (|reply| reply[0] = b'<', "not a KV transfer"),
        (|reply| reply[4] = 2, "the other version 2"),
        (|reply| reply[15] = b'x', "and the pool \"config=x"),
        (|reply| _ = reply.pop(), "its reply is cut off"),
        (|reply| reply.push(0), "its reply is damaged"),
    ];
    for (change, words) in changes {
        let [decode, _pool] = decode_worker_with(model.path(), &[], move |decode, _, mut reply| {
            change(&mut reply);
            send(decode, "200 OK", &reply);
        });
        falls_back(&decode, &alone, words);
    }
}

#[test]
fn one_pods_refusal_gets_a_second_try_and_a_redirect_none() {
    let model = small_model();
    for (status, counts) in [
        ("409 Conflict", [1, 0]),
        ("429 Too Many Requests", [1, 0]),
        ("503 Service Unavailable", [1, 0]),
        ("307 Temporary Redirect\r\nlocation: /prefill", [0, 1]),
    ] {
        let [decode, _pool] =
            decode_worker_with(model.path(), &[], move |decode, number, reply| match number {
                0 => send(decode, status, b""),
                _ => send(decode, "200 OK", &reply),
            });
        choices(&decode, &long(0));
        assert_eq!(remote_prefills(&decode), counts, "{status}");
    }
}

#[test]
fn the_timeout_is_for_each_256_tokens_and_not_for_the_whole_or_for_a_byte() {
    let model = small_model();
    // 1,024 tokens a second for longer than the timeout, and then 32 a second.
    for (tokens, timeout, pieces, counts) in [(6000, 5, 24, [1, 0]), (403, 2, 50, [0, 1])] {
        let timeout = format!("--remote-prefill-timeout={timeout}");
        let [decode, _pool] =
            decode_worker_with(model.path(), &[&timeout], move |decode, _, reply| {
                send(decode, "200 OK", b"");
                for piece in reply.chunks(reply.len().div_ceil(pieces)) {
                    thread::sleep(Duration::from_millis(250));
                    _ = decode.write_all(piece);
                }
            });
        choices(&decode, &with(&long(0), json!({"prompt": vec![1; tokens]})));
        assert_eq!(remote_prefills(&decode), counts);
    }
}

#[test]
fn a_newline_in_the_pools_error_cannot_forge_a_line_of_the_log() {
    let model = small_model();
    let [decode, _pool] = decode_worker_with(model.path(), &[], |decode, _, _| {
        send(decode, "500 Oops", br#"{"error": {"message": "one\r\n ERROR two"}}"#);
    });
    choices(&decode, &long(0));
    eventually("it is logged", || decode.log().contains("ERROR two"));
    assert!(decode.log().contains(r"one\r\n ERROR two"), "{}", decode.log());
}
