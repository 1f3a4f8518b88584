//! A soak in which a fifth of 128 clients misbehave, with the allocator as it is in production.
//!
//! `SOAK_ROUNDS=50` makes the long run, and `--nocapture` shows its figures.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpStream;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};

use crate::soak::valid_request;
use crate::support::{
    CHAT, COMPLETIONS, Server, Wire, copy_of_tiny_model, eventually, inferrum, long_reply,
    long_token_model, with,
};

const CLIENTS: usize = 128;
const MISBEHAVING: usize = 26;
const MIB: usize = 1 << 20;
const MAX_UNREAD_BYTES: usize = 16 * MIB;
const MAX_QUEUED_BYTES: usize = 32 * MIB;
const MAX_GRAMMAR_BYTES: usize = 32 * MIB;
const KV_CACHE_BYTES: usize = 8 * MIB;
/// The free allowances and the buffers of the clients' connections.
const CONNECTION_BYTES: usize = CLIENTS * 384 * 1024;
/// What a worker takes for a reply of 8 MiB: its text, its JSON, and a copy while that grows.
const WORKER_BYTES: usize = 24 * MIB;
/// How long a client that is going to leave stays first.
const STAY: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Copy)]
enum Misbehaviour {
    NeverReadsAStream,
    NeverReadsAFinishedStream,
    NeverReadsAWholeReply,
    NeverReadsDetokenizedText,
    LeavesAtOnce,
    LeavesAfterANewline,
    LeavesALongPromptWithManyChoices,
    LeavesASlowSchema,
    LeavesManyChoicesWithSlowMasks,
    SendsALargeBody,
}

const MISBEHAVIOURS: [Misbehaviour; 10] = {
    use Misbehaviour::*;
    [
        NeverReadsAFinishedStream,
        NeverReadsAWholeReply,
        NeverReadsDetokenizedText,
        NeverReadsAStream,
        LeavesAtOnce,
        LeavesAfterANewline,
        LeavesALongPromptWithManyChoices,
        LeavesASlowSchema,
        LeavesManyChoicesWithSlowMasks,
        SendsALargeBody,
    ]
};

struct Client<'a> {
    server: &'a Server,
    number: usize,
    random: StdRng,
    /// For each request to generate, its id and the outcome that it must be counted with.
    outcomes: Vec<(String, &'static str)>,
    /// They stay open until all clients are done.
    unread: Vec<TcpStream>,
}

impl Client<'_> {
    fn next_id(&self) -> String {
        format!("{}-{}", self.number, self.outcomes.len())
    }

    fn send(&self, path: &str, body: &Value) -> TcpStream {
        let mut connection = self.server.connect();
        let headers = format!("x-request-id: {}\r\n", self.next_id());
        connection.send(&format!("POST {path}"), &headers, &body.to_string());
        connection
    }

    fn expect(&mut self, outcome: &'static str) {
        self.outcomes.push((self.next_id(), outcome));
    }

    fn behave(&mut self) {
        let path = *[COMPLETIONS, CHAT].choose(&mut self.random).unwrap();
        let max_tokens = self.random.random_range(1..20);
        let request =
            with(&valid_request(path, &mut self.random), json!({"max_tokens": max_tokens}));
        self.succeed(path, &request);
        let probe = *["GET /livez", "GET /health"].choose(&mut self.random).unwrap();
        assert_eq!(self.server.connect().exchange(probe, "", "").status, 200);
    }

    fn succeed(&mut self, path: &str, request: &Value) {
        let answer = self.send(path, request).answer();
        assert!(answer.status == 200 && !answer.body.contains("\"error\":"), "{answer:?}");
        self.expect("success");
    }

    fn misbehave(&mut self, how: Misbehaviour) {
        match how {
            Misbehaviour::NeverReadsAFinishedStream => self.never_read(COMPLETIONS, true),
            Misbehaviour::NeverReadsAWholeReply => self.never_read(COMPLETIONS, false),
            Misbehaviour::NeverReadsDetokenizedText => self.never_read("/detokenize", false),
            Misbehaviour::NeverReadsAStream => {
                self.leave(json!({"stream": true, "n": 8, "logprobs": 20, "max_tokens": 6000}), "");
            }
            Misbehaviour::LeavesAtOnce => {
                for _ in 0..10 {
                    drop(self.send(CHAT, &Server::endless()));
                    self.expect("aborted");
                }
            }
            Misbehaviour::LeavesAfterANewline => self.leave(json!({}), "\r\n"),
            Misbehaviour::LeavesALongPromptWithManyChoices => {
                let prompt: Vec<_> = (0..8000).map(|index| index % 256).collect();
                let fields = json!({"prompt": prompt, "n": 128, "max_tokens": 8000, "repetition_penalty": 1.1});
                self.leave(fields, "");
            }
            Misbehaviour::LeavesASlowSchema => {
                let fields = self.endless_array();
                self.leave(fields, "");
            }
            Misbehaviour::LeavesManyChoicesWithSlowMasks => {
                let fields = with(&self.endless_array(), json!({"n": 48, "max_tokens": 20_000}));
                self.leave(fields, "");
            }
            Misbehaviour::SendsALargeBody => {
                let request = json!({"prompt": "Hi", "max_tokens": 1, "user": "x".repeat(MIB)});
                self.succeed(COMPLETIONS, &request);
            }
        }
    }

    /// Sends a request that would outlast the test, then `surplus`, and leaves.
    fn leave(&mut self, fields: Value, surplus: &str) {
        let mut connection = self.send(COMPLETIONS, &with(&Server::endless(), fields));
        connection.write_all(surplus.as_bytes()).unwrap();
        thread::sleep(STAY);
        self.expect("aborted");
    }

    /// Reads only as much as tells a reply from a refusal.
    fn never_read(&mut self, path: &str, stream: bool) {
        let request = long_reply(self.random.random_range(6..=8));
        let request = if stream { with(&request, json!({"stream": true})) } else { request };
        let mut connection = self.send(path, &request);
        assert!(matches!(connection.answer_head().status, 200 | 429));
        let is_refused = connection.read_through("\":").ends_with("{\"error\":");
        if path == COMPLETIONS {
            self.expect(if is_refused { "rejected" } else { "aborted" });
        }
        self.unread.push(connection);
    }

    /// A schema that no cache has seen, and that no reply completes within the test.
    fn endless_array(&mut self) -> Value {
        let prefix: u16 = self.random.random();
        let property = |index| (format!("{prefix}_{index}"), json!({"type": "boolean"}));
        let properties: Map<_, _> = (0..100).map(property).collect();
        let object =
            json!({"type": "object", "properties": properties, "additionalProperties": false});
        let schema = json!({"type": "array", "items": object, "minItems": 5000});
        let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
        json!({"response_format": format, "ignore_eos": false})
    }
}

/// The id and the outcome of each request that has been logged.
fn logged(server: &Server) -> Vec<(String, String)> {
    let field = |line: &str, name| Some(line.split_once(name)?.1.split('"').nth(1)?.to_owned());
    let of_line = |line| Some((field(line, "request_id=")?, field(line, "outcome=")?));
    server.log().lines().filter_map(of_line).collect()
}

#[test]
fn nobody_else_fails_all_are_counted_as_they_ended_and_memory_stays_within_the_budgets() {
    let rounds = std::env::var("SOAK_ROUNDS").map_or(3, |count| count.parse().unwrap());
    let model = long_token_model();
    let mut serve = inferrum();
    serve.arg("serve").arg(model.path()).env_remove("GLIBC_TUNABLES");
    serve.env("INFERRUM_MAX_UNREAD_BYTES", MAX_UNREAD_BYTES.to_string());
    serve.arg(format!("--max-queued-bytes={MAX_QUEUED_BYTES}"));
    serve.arg(format!("--max-grammar-bytes={MAX_GRAMMAR_BYTES}"));
    serve.arg(format!("--kv-cache-memory-bytes={KV_CACHE_BYTES}"));
    // With room for all choices, a client that leaves without reading knows its outcome.
    let server = Server::spawn(serve.arg("--max-queued-requests=4096"));
    server.wait_until_ready();
    let idle_bytes = server.peak_bytes();

    let run = |number: usize| {
        let random = StdRng::seed_from_u64(number as u64);
        let mut client =
            Client { server: &server, number, random, outcomes: vec![], unread: vec![] };
        for _ in 0..rounds {
            if number < MISBEHAVING {
                client.misbehave(MISBEHAVIOURS[number % MISBEHAVIOURS.len()]);
            } else {
                client.behave();
            }
        }
        client
    };
    let clients: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..CLIENTS).map(|number| scope.spawn(move || run(number))).collect();
        threads.into_iter().map(ScopedJoinHandle::join).map(Result::unwrap).collect()
    });
    let expected: BTreeMap<_, _> = clients.into_iter().flat_map(|client| client.outcomes).collect();

    eventually("all are logged", || logged(&server).len() >= expected.len());
    server.wait_for_requests(0, 0);
    let mut unmatched = expected.clone();
    for (id, outcome) in logged(&server) {
        assert_eq!(unmatched.remove(&id), Some(&*outcome), "request {id}");
    }
    for outcome in ["success", "rejected", "aborted", "error"] {
        let count = expected.values().filter(|&&expected| expected == outcome).count();
        println!("{outcome}: {count}");
        assert_eq!(server.counted(outcome), count, "{outcome}");
    }

    // Heavy jobs run one on each core, and at most nine clients ask for large replies.
    let workers = thread::available_parallelism().unwrap().get().min(9);
    let budgets = MAX_UNREAD_BYTES + MAX_QUEUED_BYTES + MAX_GRAMMAR_BYTES;
    let limit = budgets + KV_CACHE_BYTES + CONNECTION_BYTES + workers * WORKER_BYTES;
    let growth = server.peak_bytes() - idle_bytes;
    println!("resident memory grew by {} MiB, of {} MiB", growth / MIB, limit / MIB);
    assert!(growth <= limit, "{growth} bytes");
}

#[test]
fn a_whole_reply_of_logprobs_takes_at_most_three_times_its_size_to_encode() {
    let model = copy_of_tiny_model();
    let mut serve = inferrum();
    serve.arg("serve").arg(model.path()).env_remove("GLIBC_TUNABLES");
    let server = Server::spawn(serve.arg(format!("--kv-cache-memory-bytes={KV_CACHE_BYTES}")));
    server.wait_until_ready();
    let idle_bytes = server.peak_bytes();

    let prompt: Vec<_> = (0..380).map(|index| index % 256).collect();
    let request = json!({"prompt": prompt, "n": 48, "echo": true, "logprobs": 20, "max_tokens": 1});
    let answer = server.connect().exchange("POST /v1/completions", "", &request.to_string());
    assert_eq!(answer.status, 200);
    let growth = server.peak_bytes() - idle_bytes;
    assert!(growth <= KV_CACHE_BYTES + 3 * answer.body.len(), "{growth} for {}", answer.body.len());
}
