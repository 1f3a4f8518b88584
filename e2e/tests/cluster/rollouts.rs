//! Replacing pods under load, and with no room to spare.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    Namespace, Prometheus, SERVING, agent, assert_none_failed, dashboard, during, eventually, run,
    stream, tiny,
};

#[test]
fn no_request_fails_or_goes_uncounted_across_a_rollout_an_eviction_and_a_scale_down() {
    let ns = Namespace::exclusive("rollout");
    // One thread each, so that three pods leave the cluster some of the two cores.
    let threads = json!({"spec": {"containers": [{"name": "runtime", "env": [{"name": "INFERRUM_THREADS", "value": "1"}]}]}});
    ns.apply("chat", json!({"replicas": 2, "podTemplate": threads}));
    ns.await_condition("chat", SERVING);
    let (url, first) = (ns.url("chat"), ns.pod_names("chat"));
    // At the default interval of 15 s.
    let prometheus = Prometheus::start(ns.name, "chat");
    eventually(|| prometheus.value("sum(up)"), Ok(2.0));
    let settle = |pods: usize| {
        ns.await_condition("chat", SERVING);
        eventually(|| ns.kubectl("get pods --output name").lines().count(), pods);
        ns.await_condition("chat", SERVING);
        // A pod waits only for a scraper that it has met.
        for pod in ns.pod_names("chat") {
            eventually(|| prometheus.value(&format!(r#"up{{pod="{pod}"}}"#)), Ok(1.0));
        }
    };
    let evict = |pod: &str| {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let line =
            format!("create --raw /api/v1/namespaces/rollout/pods/{pod}/eviction --filename -");
        ns.try_kubectl(&line, &eviction.to_string())
    };
    let disruptions = || {
        ns.patch("infs/chat", json!({"spec": {"engine": {"maxNumSeqs": 32}}}));
        settle(2);
        let second = ns.pod_names("chat");
        assert!(second.iter().all(|pod| !first.contains(pod)));
        evict(&second[0]).unwrap();
        assert!(evict(&second[1]).unwrap_err().contains("disruption budget"));
        settle(2);
        ns.kubectl("scale infs/chat --replicas 1");
        settle(1);
    };
    // Whether a client keeps its connection, and how long its streams are.
    let clients =
        [(true, 2), (true, 2), (true, 2), (true, 30), (true, 300), (false, 2), (false, 300)];
    let results = during(disruptions, |going| {
        let client = |keeps_alive: bool, tokens| {
            let kept = agent();
            let ask = || {
                stream(&if keeps_alive { kept.clone() } else { agent() }, &url, "Count:", tokens)
            };
            std::iter::from_fn(|| going().then(ask)).take(50_000).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let clients = clients
                .map(|(keeps_alive, tokens)| scope.spawn(move || client(keeps_alive, tokens)));
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<Vec<_>>()
        })
    });
    assert_none_failed(&results);

    let exact_count = |range| {
        let mut queries = dashboard::queries(ns.name, range).into_iter();
        queries.find(|(title, _)| title == "Requests in this time range").unwrap().1
    };
    let total = format!("sum({})", exact_count("1h"));
    eventually(|| prometheus.value(&total), Ok(results.len() as f64));
    let documented = run(&["cat", "docs/monitoring.md"]).split_whitespace().collect::<String>();
    let of_dashboard = exact_count("1h").replace(ns.name, "default").replace(' ', "");
    assert!(documented.contains(&of_dashboard), "docs/monitoring.md lacks {of_dashboard}");
}

#[test]
fn a_draining_pod_finishes_its_stream_and_is_still_scraped() {
    let ns = Namespace::new("draining");
    ns.apply("chat", tiny(json!({"monitoring": {"interval": "1s"}})));
    ns.await_condition("chat", SERVING);
    let prometheus = Prometheus::start(ns.name, "chat");
    eventually(|| prometheus.value("sum(up)"), Ok(1.0));

    // A request whose body is slow to come holds the drain open for as long as the test needs.
    use std::io::{Read, Write};
    let address = format!("{}:8000", ns.pods("chat")[0]["status"]["podIP"].as_str().unwrap());
    let mut connection = std::net::TcpStream::connect(&address).unwrap();
    let (padding, body) = (200, r#"{"prompt": "a", "stream": true}"#);
    write!(
        connection,
        "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n",
        padding + body.len()
    )
    .unwrap();
    let mut left = padding;
    let mut trickle = || {
        left -= connection.write(b" ").unwrap();
    };
    ns.kubectl("scale infs/chat --replicas 0");
    let refuses = || {
        trickle();
        crate::support::curl(&["--data", "{}", &format!("http://{address}/v1/completions")])
            .is_err_and(|it| it.contains("503"))
    };
    eventually(refuses, true);
    // A sample that is newer than the first refusal was taken from a draining pod.
    let now = prometheus.value("vector(time())").unwrap();
    let is_scraped = || {
        trickle();
        prometheus
            .value("max(timestamp(inferrum_requests_total))")
            .is_ok_and(|time| time > now + 3.0)
    };
    eventually(is_scraped, true);
    write!(connection, "{}{body}", " ".repeat(left)).unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    assert!(
        reply.starts_with("HTTP/1.1 200") && reply.contains("[DONE]") && !reply.contains("error"),
        "{reply}"
    );
}

/// A spec whose pods each take one of `count` devices, which are all that the node has.
fn on_scarce_devices(ns: &Namespace, count: u32) -> Value {
    let resource = format!("nvidia.com/{}", ns.name);
    ns.patch(
        "node/node1 --subresource status",
        json!({"status": {"capacity": {&resource: count.to_string()}}}),
    );
    tiny(
        json!({"replicas": count, "resources": {"limits": {resource: 1}}, "engine": {"device": "CPU"}}),
    )
}

#[test]
fn with_every_gpu_taken_pods_are_replaced_one_at_a_time() {
    let ns = Namespace::new("crowded");
    ns.apply("chat", on_scarce_devices(&ns, 3));
    ns.await_condition("chat", SERVING);
    let (name, old) = (ns.name, ns.pod_names("chat"));

    let rollout = || {
        ns.patch("infs/chat", json!({"spec": {"engine": {"maxNumSeqs": 8}}}));
        assert!(
            ns.await_condition("chat", "Reconciling=True/Unschedulable")
                .contains("node autoscaler")
        );
        assert!(old.iter().all(|pod| ns.pod_names("chat").contains(pod)));
        ns.await_event("chat", "Replacing", "one at a time");
        ns.await_condition("chat", SERVING);
    };
    let fewest_ready = during(rollout, |going| {
        let ready = || {
            thread::sleep(Duration::from_millis(300));
            run(&[
                "kubectl",
                "get",
                "deployment/chat",
                "-n",
                name,
                "-o",
                "jsonpath={.status.readyReplicas}",
            ])
        };
        std::iter::from_fn(|| going().then(ready)).min()
    });
    assert_eq!(fewest_ready.unwrap(), "2");
    assert!(ns.pod_names("chat").iter().all(|pod| !old.contains(pod)));
    assert_eq!(ns.get("deployment/chat")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
}

#[test]
fn the_last_ready_pod_goes_only_when_the_spec_asks() {
    let ns = Namespace::new("last");
    ns.apply("chat", on_scarce_devices(&ns, 1));
    ns.await_condition("chat", SERVING);
    let old = ns.pod_names("chat").remove(0);

    ns.kubectl("rollout restart deployment/chat");
    ns.await_condition("chat", "Stalled=True/NoRoomToSurge");
    ns.patch("infs/chat", json!({"spec": {"engine": {"maxNumSeqs": 8}}}));
    assert!(
        ns.await_condition("chat", "Stalled=True/NoRoomToSurge").contains("strategy to Replace")
    );
    assert!(ns.pod_names("chat").contains(&old));
    assert_eq!(ns.get("infs/chat")["status"]["readyReplicas"], 1);

    ns.patch("infs/chat", json!({"spec": {"rollout": {"strategy": "Replace"}}}));
    ns.await_condition("chat", SERVING);
    assert!(!ns.pod_names("chat").contains(&old));
}

#[test]
fn scaling_a_stuck_rollout_up_or_down_stops_no_more_serving_pods() {
    let ns = Namespace::new("stuck");
    ns.apply("chat", on_scarce_devices(&ns, 3));
    ns.await_condition("chat", SERVING);
    let old = ns.pod_names("chat");
    ns.patch("infs/chat", json!({"spec": {"model": {"uri": "pvc://models/misspelt"}}}));
    ns.await_condition("chat", "Stalled=True/ModelNotFound");

    for (replicas, serving) in [(4, 2), (6, 2), (1, 1)] {
        ns.kubectl(&format!("scale infs/chat --replicas {replicas}"));
        let is_settled = || {
            let deployment = ns.get("deployment/chat");
            deployment["spec"]["replicas"] == replicas
                && deployment["status"]["observedGeneration"]
                    == deployment["metadata"]["generation"]
                && deployment["status"]["replicas"] == replicas + 1
        };
        eventually(is_settled, true);
        thread::sleep(Duration::from_secs(3));
        let left = ns.pod_names("chat").into_iter().filter(|pod| old.contains(pod));
        assert_eq!(left.count(), serving, "at {replicas} replicas");
    }
}
