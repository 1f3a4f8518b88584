//! A server that has drained waits for its scrapers.

use std::thread::sleep;
use std::time::Duration;

use crate::support::{COMPLETIONS, Server, Wire, eventually};

const SHORT: &str = r#"{"prompt": "Hi", "max_tokens": 1}"#;
const PATIENT: &str = "--final-scrape-timeout=3600";

fn scrape_as(server: &Server, scraper: &str) -> String {
    let headers = format!("user-agent: {scraper}\r\nx-prometheus-scrape-timeout-seconds: 10\r\n");
    server.connect().exchange("GET /metrics", &headers, "").body
}

fn await_the_wait(server: &Server) {
    eventually("it waits for scrapers", || server.log().contains("to come once more"));
}

#[track_caller]
fn assert_stays(server: &mut Server) {
    sleep(Duration::from_millis(500));
    assert!(server.is_running());
}

#[test]
fn the_exit_waits_until_every_scraper_has_seen_the_last_request() {
    let mut server = Server::tiny(&[PATIENT]);
    let [mut first, mut second] = [server.connect(), server.connect()];
    assert!(scrape_as(&server, "a").contains("\ninferrum_ready 1\n"));
    scrape_as(&server, "b");
    assert_eq!(server.metric("inferrum_scrapers", &[]), 2.0);
    server.terminate();
    assert_eq!(first.exchange("POST /v1/completions", "", SHORT).status, 200);
    await_the_wait(&server);

    assert!(scrape_as(&server, "a").contains("\ninferrum_ready 0\n"));
    assert_eq!(server.counted("success"), 1);
    assert_stays(&mut server);
    // This request is news to the scraper that has already come.
    assert_eq!(second.exchange("POST /v1/completions", "", SHORT).status, 200);
    scrape_as(&server, "b");
    assert_stays(&mut server);
    let last = scrape_as(&server, "a");
    assert!(last.contains(r#"inferrum_responses_total{code="200",route="completions"} 2"#));
    assert!(server.exit_status().success());
}

#[test]
fn requests_that_the_drain_timeout_ends_are_scraped_too() {
    let mut server = Server::tiny(&[PATIENT, "--drain-timeout=0"]);
    scrape_as(&server, "a");
    let mut stream = server.stream(COMPLETIONS, &Server::endless());
    stream.next().unwrap();
    server.terminate();
    assert!(stream.last().unwrap()["error"].is_object());
    eventually("it is counted", || server.counted("error") == 1);
    scrape_as(&server, "a");
    assert!(server.exit_status().success());
}

#[test]
fn the_wait_ends_at_its_timeout_or_at_a_second_signal() {
    let mut server = Server::tiny(&["--final-scrape-timeout=3"]);
    scrape_as(&server, "a");
    server.terminate();
    assert!(server.exit_status().success());
    eventually("it is logged", || server.log().contains("no scrape came from [127.0.0.1]"));

    let mut server = Server::tiny(&[PATIENT]);
    scrape_as(&server, "a");
    server.terminate();
    await_the_wait(&server);
    server.terminate();
    assert!(server.exit_status().success());
}

#[test]
fn a_reader_of_the_metrics_that_is_no_scraper_is_not_waited_for() {
    let mut server = Server::tiny(&[PATIENT]);
    server.scrape();
    server.terminate();
    assert!(server.exit_status().success());
}
