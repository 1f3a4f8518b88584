//! Shutting down, and being stopped for a while.

use std::io::{BufRead, BufReader, pipe};
use std::net::TcpStream;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{
    COMPLETIONS, Server, Wire, eventually, inferrum, long_reply, long_token_model, testdata, with,
};

const POST: &str = "POST /v1/completions";
const SHORT: &str = r#"{"prompt": "Hi", "max_tokens": 1}"#;

#[test]
fn sigterm_finishes_the_requests_in_flight_and_takes_no_more() {
    let mut server = Server::tiny(&["--max-num-seqs=1"]);
    let in_the_way = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    let request = json!({"prompt": "Hi", "max_tokens": 50, "ignore_eos": true});
    let in_flight = server.stream(COMPLETIONS, &request);

    server.terminate();
    eventually("it drains", || server.get("/health").0 == 503);
    assert_eq!(server.connect().exchange(POST, "", SHORT).status, 503);
    assert_eq!([server.get("/livez").0, server.get("/metrics").0], [200, 200]);

    drop(in_the_way);
    let chunks: Vec<_> = in_flight.collect();
    assert_eq!((chunks.len(), &chunks[49]["choices"][0]["finish_reason"]), (50, &json!("length")));
    assert!(server.exit_status().success());
}

#[test]
fn past_the_drain_timeout_a_stream_ends_with_an_error() {
    let mut server = Server::tiny(&["--drain-timeout=0"]);
    let mut stream = server.stream(COMPLETIONS, &Server::endless());
    stream.next().unwrap();
    server.terminate();
    let last = stream.last().unwrap();
    assert_eq!(last["error"]["message"], "the server stopped before the reply was complete");
    assert!(server.exit_status().success());
}

#[test]
fn a_connection_from_before_sigterm_gets_one_more_request_served_and_is_told_to_close() {
    let mut server = Server::tiny(&[]);
    let in_flight = server.send_and_hold(COMPLETIONS, &Server::endless());
    let [mut client, mut prober] = [server.connect(), server.connect()];
    assert!(!client.exchange(POST, "", SHORT).head.contains("connection: close"));
    assert_eq!(prober.exchange("GET /health", "", "").status, 200);
    server.wait_for_requests(1, 0);

    server.terminate();
    eventually("it drains", || server.get("/health").0 == 503);
    for (connection, line, status) in [
        (&mut client, POST, 200),
        (&mut prober, "GET /health", 503),
        (&mut server.connect(), POST, 503),
        (&mut server.connect(), "GET /metrics", 200),
    ] {
        let answer = connection.exchange(line, "", SHORT);
        assert_eq!(answer.status, status, "{line}");
        assert!(answer.head.contains("connection: close") && connection.is_closed(), "{line}");
    }
    drop(in_flight);
    assert!(server.exit_status().success());
}

#[test]
fn the_exit_waits_two_seconds_for_a_client_that_has_just_had_a_reply_and_not_for_ever() {
    let mut server = Server::tiny(&[]);
    let (mut client, before) = (server.connect(), Instant::now());
    assert_eq!(client.exchange(POST, "", SHORT).status, 200);
    server.terminate();
    assert!(server.exit_status().success());
    assert!(before.elapsed() >= Duration::from_secs(2) && client.is_closed());
}

#[test]
fn a_drain_waits_for_a_whole_reply_that_is_read_slowly() {
    let mut server = Server::start(long_token_model().path(), &[]);
    let mut client = server.send_and_hold(COMPLETIONS, &long_reply(8));
    let head = client.answer_head();
    server.terminate();
    // Longer than a server that has finished draining waits for its last writes.
    sleep(Duration::from_secs(8));
    assert_eq!(server.counted("success"), 0);
    assert!(client.answer_body(head).body.len() > 8 << 20);
    assert!(server.exit_status().success());
    eventually("it is logged", || server.log().contains(r#"outcome="success""#));
}

#[test]
fn a_reply_that_the_drain_timeout_cuts_off_is_no_success() {
    let mut server = Server::start(long_token_model().path(), &["--drain-timeout=0"]);
    let mut client = server.send_and_hold(COMPLETIONS, &long_reply(8));
    assert_eq!(client.answer_head().status, 200);
    server.terminate();
    assert!(server.exit_status().success());
    eventually("it is logged", || server.log().contains("request ended"));
    assert!(server.log().contains(r#"outcome="aborted""#));
}

#[test]
fn a_process_that_is_stopped_for_longer_than_the_step_timeout_goes_on() {
    let server = Server::tiny(&["--step-timeout=2"]);
    // The device is busy nearly all the time with so long a prompt.
    let long = with(&Server::endless(), json!({"prompt": vec![7; 30_000], "max_tokens": 2000}));
    let running = server.send_and_hold(COMPLETIONS, &long);
    server.wait_for_requests(1, 0);
    server.signal("STOP");
    sleep(Duration::from_secs(3));
    server.signal("CONT");
    drop(running);
    assert_eq!(server.post(COMPLETIONS, SHORT).0, 200);
    assert_eq!(server.get("/livez").0, 200);
}

#[test]
fn sigterm_ends_a_server_whose_log_nobody_reads() {
    let (reader, writer) = pipe().unwrap();
    let mut serve = inferrum();
    serve.arg("serve").arg(testdata("tiny-llama"));
    serve.args(["--port=0", "--print-iter-log", "--max-num-batched-tokens=1", "--device=instant"]);
    let mut process = serve.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut log = BufReader::new(reader).lines().map(Result::unwrap);
    let address = log.next().unwrap().split_once("http://").unwrap().1.to_owned();
    log.find(|line| line.contains("ready to serve")).unwrap();
    // More lines than the pipe and the server's own buffer hold.
    let request = json!({"prompt": vec![7; 18_000], "max_tokens": 1}).to_string();
    assert_eq!(TcpStream::connect(address).unwrap().exchange(POST, "", &request).status, 200);

    let kill = format!("kill -TERM {}", process.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    eventually("the server exits", || process.try_wait().unwrap().is_some());
    assert!(process.wait().unwrap().success());
}
