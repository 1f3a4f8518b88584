//! Clients that are slow, idle, many or large.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::support::{
    CHAT, COMPLETIONS, Server, Wire, eventually, inferrum, long_reply, long_token_model, testdata,
    with,
};

const POST: &str = "POST /v1/completions";
const SHORT: &str = r#"{"prompt": "Hi", "max_tokens": 1}"#;

#[test]
fn a_client_that_idles_or_is_slow_to_send_is_cut_off_and_one_that_waits_for_the_model_is_not() {
    let server = Server::tiny(&["--client-timeout=1", "--max-num-seqs=1"]);
    let running = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    let mut patient = server.send_and_hold(COMPLETIONS, &json!({"prompt": "Hi"}));

    let [mut silent, mut idle, mut in_head, mut in_body] = [(); 4].map(|()| server.connect());
    assert_eq!(idle.exchange("GET /health", "", "").status, 200);
    write!(in_head, "POST {CHAT} HTTP/1.1\r\nhost").unwrap();
    in_body.announce(CHAT, "", 9);
    let answer = in_body.answer();
    assert!(answer.status == 408 && answer.body.contains("--client-timeout"), "{answer:?}");
    assert_eq!(
        [&mut silent, &mut idle, &mut in_head, &mut in_body].map(Wire::is_closed),
        [true; 4]
    );
    let mut scraper = server.connect();
    let counted = r#"inferrum_requests_total{outcome="rejected",route="chat"} 1"#;
    assert!(scraper.exchange("GET /metrics", "", "").body.contains(counted));

    drop(running);
    assert_eq!(patient.answer().status, 200);
}

#[test]
fn a_client_that_stops_reading_stalls_nobody_and_is_cut_off() {
    let server = Server::tiny(&["--client-timeout=1"]);
    let request = json!({"stream": true, "logprobs": true, "top_logprobs": 20});
    let _unread = server.send_and_hold(CHAT, &with(&Server::endless(), request));
    let counted = r#"inferrum_requests_total{outcome="aborted",route="chat"} 1"#;
    eventually("it is cut off", || {
        let mut other = server.connect();
        let short = r#"{"prompt": "Hi", "max_tokens": 2}"#;
        assert_eq!(other.exchange("POST /v1/completions", "", short).status, 200);
        other.exchange("GET /metrics", "", "").body.contains(counted)
    });
}

#[test]
fn a_reply_that_is_generated_whole_and_never_read_is_no_success() {
    let server = Server::tiny(&[]);
    // Far more than the sockets hold, and less than --max-unread-bytes.
    let request =
        json!({"stream": true, "n": 16, "max_tokens": 350, "logprobs": true, "top_logprobs": 20});
    let unread = server.send_and_hold(CHAT, &with(&Server::endless(), request));
    let finished = || server.metric("vllm:request_success_total", &[r#"finished_reason="length""#]);
    eventually("it is generated", || finished() == 16.0);
    let counted = |outcome| server.metric("inferrum_requests_total", &["chat", outcome]);
    assert_eq!(["success", "aborted"].map(counted), [0.0, 0.0]);
    drop(unread);
    eventually("it is counted", || counted("aborted") == 1.0);
    assert_eq!(counted("success"), 0.0);
}

#[test]
fn a_client_that_leaves_after_sending_more_than_its_body_cancels_its_request() {
    let server = Server::tiny(&[]);
    for (index, surplus) in ["\r\n", "GET /health HTTP/1.1\r\n\r\n"].into_iter().enumerate() {
        let mut connection = server.send_and_hold(COMPLETIONS, &Server::endless());
        connection.write_all(surplus.as_bytes()).unwrap();
        server.wait_for_requests(1, 0);
        drop(connection);
        eventually("it is counted", || {
            server.counted("aborted") + server.counted("success") > index
        });
        assert_eq!(server.counted("success"), 0, "{surplus:?}");
    }
}

#[test]
fn requests_whose_clients_leave_at_once_are_all_counted() {
    let server = Server::tiny(&[]);
    // While the server is stopped, each request and its client's close arrive together.
    server.signal("STOP");
    (0..250).for_each(|_| drop(server.send_and_hold(COMPLETIONS, &Server::endless())));
    server.signal("CONT");
    (0..250).for_each(|_| drop(server.send_and_hold(CHAT, &Server::endless())));
    eventually("all are counted", || server.counted("aborted") == 500);
    server.wait_for_requests(0, 0);
    assert_eq!(["success", "rejected", "error"].map(|outcome| server.counted(outcome)), [0; 3]);
}

#[test]
fn unread_replies_keep_out_no_probe_and_give_up_their_connections() {
    let server = Server::start(long_token_model().path(), &["--max-connections=2"]);
    let _unread = [true, false].map(|stream| {
        let request = with(&long_reply(8), json!({"stream": stream}));
        let mut connection = server.send_and_hold(COMPLETIONS, &request);
        connection.read_through("~");
        connection
    });
    assert_eq!(server.connect().exchange("GET /livez", "", "").status, 200);
    eventually("a request gets in", || server.connect().exchange(POST, "", SHORT).status == 200);
    eventually("an unread reply is cut off", || server.counted("aborted") >= 1);
    assert_eq!(server.counted("success"), 1);
}

#[test]
fn with_every_connection_busy_probes_and_scrapes_get_in_and_other_requests_get_a_503() {
    let server = Server::tiny(&["--max-connections=1"]);
    let mut busy = server.stream(COMPLETIONS, &Server::endless());
    busy.next().unwrap();
    let mut probes = ["/livez", "/health", "/metrics"].map(|path| (path, server.connect()));
    for (path, probe) in &mut probes {
        assert_eq!(probe.exchange(&format!("GET {path}"), "", "").status, 200);
        assert!(probe.is_closed(), "{path}");
    }
    let refusal = server.connect().exchange(POST, "", SHORT);
    assert!(refusal.status == 503 && refusal.body.contains("--max-connections"), "{refusal:?}");
    assert_eq!(["rejected", "aborted"].map(|outcome| server.counted(outcome)), [1, 0]);
}

#[test]
fn at_the_limit_idle_connections_make_room_and_busy_ones_stay() {
    let server = Server::tiny(&["--max-connections=4"]);
    let _busy = server.send_and_hold(COMPLETIONS, &Server::endless());
    server.wait_for_requests(1, 0);
    let mut idle: Vec<_> = (0..20).map(|_| server.connect()).collect();
    let scrape = server.connect().exchange("GET /metrics", "", "").body;
    assert!(scrape.contains("vllm:num_requests_running{model_name=\"test\"} 1"));
    assert!(idle[..18].iter_mut().all(Wire::is_closed));
    assert_eq!(idle[19].exchange("GET /health", "", "").status, 200);
}

/// Returns once the server has taken the bytes from its socket.
fn upload(connection: &mut TcpStream, length: usize) {
    connection.write_all(&vec![b' '; length]).unwrap();
    let port = format!(":{:04X} ", connection.local_addr().unwrap().port());
    eventually("both ends' queues are empty", || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets
            .lines()
            .filter(|line| line.contains(&port))
            .all(|line| line.contains(" 00000000:00000000 "))
    });
}

#[test]
fn past_the_queued_bytes_the_largest_body_gets_a_429_and_a_declared_length_reserves_nothing() {
    let server = Server::tiny(&["--max-queued-bytes=16Mi"]);
    let body = |bytes| json!({"prompt": "Hi", "max_tokens": 1, "user": "x".repeat(bytes)});
    let mut slow = server.connect();
    slow.announce(COMPLETIONS, "", 16 << 20);
    assert_eq!(server.post(COMPLETIONS, &body(9 << 20)).0, 200);

    upload(&mut slow, 7 << 20);
    let (status, refusal) = server.post(COMPLETIONS, &body(10 << 20));
    assert!(status == 429 && refusal.to_string().contains("--max-queued-bytes"), "{refusal}");

    // With all of the room taken, a small body needs none, and a medium one takes it.
    upload(&mut slow, (9 << 20) - 1);
    let mut last = server.connect();
    last.announce(COMPLETIONS, "", 1 << 20);
    upload(&mut last, 128 << 10);
    assert_eq!(server.post(COMPLETIONS, &body(60 << 10)).0, 200);
    assert_eq!(server.counted("rejected"), 1);
    assert_eq!(server.post(COMPLETIONS, &body(100 << 10)).0, 200);
    let refusal = slow.answer();
    assert!(refusal.status == 429 && refusal.body.contains("--max-queued-bytes"), "{refusal:?}");
}

#[test]
fn what_is_too_large_is_refused_before_it_has_all_arrived() {
    let server = Server::tiny(&[]);
    let mut declared = server.connect();
    declared.announce(CHAT, "expect: 100-continue\r\n", (16 << 20) + 1);
    assert_eq!(declared.answer().status, 413);

    let mut chunked = server.connect();
    write!(chunked, "POST {CHAT} HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n\r\n")
        .unwrap();
    (0..17).for_each(|_| write!(chunked, "100000\r\n{}\r\n", " ".repeat(1 << 20)).unwrap());
    assert_eq!(chunked.answer().status, 413);

    let mut long_head = server.connect();
    let start = "GET /health HTTP/1.1\r\nname: ";
    write!(long_head, "{start}{}", "x".repeat((64 << 10) - start.len())).unwrap();
    assert_eq!(long_head.answer().status, 431);
}

#[test]
fn the_ipv6_wildcard_takes_both_kinds_of_address() {
    let server =
        Server::spawn(inferrum().arg("serve").arg(testdata("tiny-llama")).arg("--host=::"));
    let port: u16 = server.address.rsplit(':').next().unwrap().parse().unwrap();
    // A host without IPv6 has no ::1, and the server falls back to IPv4.
    for host in
        ["127.0.0.1", "::1"].into_iter().filter(|&host| TcpListener::bind((host, 0)).is_ok())
    {
        let mut connection = TcpStream::connect((host, port)).unwrap();
        assert_eq!(connection.exchange("GET /livez", "", "").status, 200, "{host}");
    }
}
