//! The operator when it is killed, stopped, or without its API server.

use serde_json::json;

use crate::prefill::counted;
use crate::support::operator::{self, Reconfigured};
use crate::support::{Namespace, SERVING, SETTLED, eventually, get, run, tiny, try_run, within};

/// Signals a process by its id on the node.
fn signal(name: &str, pid: &str) {
    run(&["e2e/cluster/innode", "kill", "-s", name, pid]);
}

fn pid_of_operator(pod: &str) -> String {
    let pids = run(&["e2e/cluster/innode", "pgrep", "--full", "^inferrum-operator "]);
    let is_pods = |pid: &&str| {
        run(&["e2e/cluster/innode", "cat", &format!("/proc/{pid}/environ")]).contains(pod)
    };
    pids.lines().find(is_pods).unwrap().to_owned()
}

fn leaders() -> usize {
    let addresses = operator::kubectl("get pods -o jsonpath={..status.podIP}");
    let leads = |address: &&str| {
        get(&format!("http://{address}:8081/metrics")).contains("\ninferrum_operator_leader 1")
    };
    addresses.split(' ').filter(leads).count()
}

#[test]
fn a_standby_takes_over_from_a_leader_that_hangs_or_is_killed_mid_reconcile() {
    let ns = Namespace::exclusive("takeover");
    let _chart = Reconfigured::with(&["--set", "replicas=2"]);
    eventually(leaders, 1);

    let first = operator::leader();
    let pid = pid_of_operator(&first);
    signal("STOP", &pid);
    ns.apply("chat", json!({"replicas": 0}));
    within(30, || ns.await_condition("chat", SETTLED));
    signal("CONT", &pid);
    eventually(leaders, 1);
    assert_ne!(operator::leader(), first);

    let names: Vec<_> = (0..30).map(|index| format!("chat-{index}")).collect();
    let service = |name| {
        let spec = tiny(json!({"replicas": 0}));
        json!({"apiVersion": "serving.inferrum.dev/v1alpha1", "kind": "InferenceService", "metadata": {"name": name}, "spec": spec})
    };
    let list = json!({"apiVersion": "v1", "kind": "List", "items": names.iter().map(service).collect::<Vec<_>>()});
    // Stopped while they are made, it meets them all at once, and is killed a moment later.
    let pid = pid_of_operator(&operator::leader());
    signal("STOP", &pid);
    ns.try_kubectl("create --filename -", &list.to_string()).unwrap();
    run(&[
        "e2e/cluster/innode",
        "sh",
        "-c",
        &format!("kill -s CONT {pid}; sleep 0.2; kill -s KILL {pid}"),
    ]);
    eprintln!(
        "killed with {} of {} objects made",
        ns.managed_objects().len(),
        7 * (names.len() + 1)
    );
    within(60, || ns.kubectl("wait --for=condition=Ready infs --all --timeout=2m"));
    eventually(|| ns.managed_objects().len(), 7 * (names.len() + 1));
}

#[test]
fn a_restart_of_the_api_server_causes_no_pass_over_every_service() {
    let ns = Namespace::exclusive("restart");
    (0..10).for_each(|index| ns.apply(&format!("chat-{index}"), json!({"replicas": 0})));
    ns.kubectl("wait --for=condition=Ready infs --all --timeout=2m");
    let address = operator::kubectl("get pods -o jsonpath={..status.podIP}");
    let passes =
        || counted(&format!("http://{address}:8081"), "inferrum_operator_reconciles_total");
    let once_quiet = || {
        let is_quiet = || {
            let before = passes();
            std::thread::sleep(std::time::Duration::from_secs(12));
            passes() == before
        };
        eventually(is_quiet, true);
        passes()
    };
    let before = once_quiet();
    let times_led =
        || operator::kubectl("logs deployment/inferrum-operator").matches(r#""leading""#).count();
    let led_before = times_led();

    signal("KILL", &run(&["e2e/cluster/innode", "pgrep", "--exact", "kube-apiserver"]));
    eventually(|| try_run(&["kubectl", "get", "--raw", "/readyz"], "").is_ok(), true);
    // Only a watch that has come back can report this.
    ns.kubectl("delete service/chat-0");
    eventually(|| ns.get("service/chat-0").is_object(), true);
    let extra = once_quiet() - before;
    // An outage that costs the Lease ends with a fresh start, which looks at every service.
    let has_restarted = times_led() > led_before;
    eprintln!("{extra} passes over 10 services; the Lease was lost: {has_restarted}");
    assert!(extra < if has_restarted { 40.0 } else { 10.0 }, "{extra}");
}

#[test]
fn services_outlive_the_api_server_and_need_no_operator_to_serve_or_go() {
    let ns = Namespace::exclusive("outage");
    ns.apply("chat", tiny(json!({})));
    ns.await_condition("chat", SERVING);
    let (health, pods, leader) =
        (format!("{}/health", ns.url("chat")), ns.pod_names("chat"), operator::leader());

    let api_server = run(&["e2e/cluster/innode", "pgrep", "--exact", "kube-apiserver"]);
    // Long enough for the leader to step down.
    signal("STOP", &api_server);
    std::thread::sleep(std::time::Duration::from_secs(12));
    signal("KILL", &api_server);
    get(&health);
    eventually(|| try_run(&["kubectl", "get", "--raw", "/readyz"], "").is_ok(), true);
    ns.kubectl("delete servicemonitor/chat");
    ns.apply("later", json!({"replicas": 0}));
    ns.await_condition("later", SETTLED);
    eventually(|| ns.get("servicemonitor/chat").is_object(), true);
    ns.await_condition("chat", "MetricsExported=True/Selected");
    assert_eq!((ns.pod_names("chat"), operator::leader()), (pods, leader));
    let log = operator::kubectl("logs deployment/inferrum-operator");
    assert!(log.contains("standing by"), "{log}");
    assert!(
        log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
        "{log}"
    );

    let _chart = Reconfigured;
    run(&["e2e/helm-install.sh", "--set", "replicas=0"]);
    eventually(|| operator::kubectl("get pods --output name"), "");
    get(&health);
    ns.kubectl("delete infs --all --timeout=30s");
    eventually(|| ns.managed_objects(), [""; 0]);
}
