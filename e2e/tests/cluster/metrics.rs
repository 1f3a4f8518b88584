//! `MetricsExported`, and the way from a pod to a real Prometheus.

use serde_json::json;

use crate::support::operator::{self, Reconfigured};
use crate::support::{
    Certificate, NODE_IP, Namespace, Prometheus, SERVING, chat_stream, curl, eventually, get, run,
    state_dir, tiny, within,
};

const SELECTED: &str = "MetricsExported=True/Selected";
const NOT_SELECTED: &str = "MetricsExported=False/NotSelected";
const SCRAPED: &str = "MetricsExported=True/Scraped";

/// Imports an image of `stand_in.c`, and returns its name.
fn stand_in_image(tag: &str, metrics: Option<String>) -> String {
    let (root, image) = (state_dir().join(tag), format!("localhost/stand-in:{tag}"));
    std::fs::create_dir_all(root.join("bin")).unwrap();
    if let Some(metrics) = metrics {
        std::fs::write(root.join("metrics.txt"), metrics).unwrap();
    }
    let build = r#"cc -static -Wall -Wextra -Werror -o "$0/bin/inferrum" e2e/tests/cluster/stand_in.c &&
        scripts/oci.py "$0" "$0.tar" --name "$1" --entrypoint inferrum --user 65532:65532 --env PATH=/bin &&
        e2e/cluster/innode ctr --namespace k8s.io images import - <"$0.tar""#;
    run(&["sh", "-c", build, root.to_str().unwrap(), &image]);
    image
}

#[test]
fn an_endpoint_that_fails_or_lacks_a_family_is_named() {
    let ns = Namespace::new("endpoints");
    ns.apply("chat", tiny(json!({})));
    ns.await_condition("chat", SELECTED);
    let family = "vllm:time_to_first_token_seconds";
    let real = get(&format!("{}/metrics", ns.url("chat")));
    let lacking = real.split_inclusive('\n').filter(|line| !line.contains(family)).collect();

    for (image, fault) in [
        (stand_in_image("not-found", None), "answers 404 Not Found".to_owned()),
        (stand_in_image("lacking", Some(lacking)), format!("lacks {family}")),
    ] {
        ns.apply("chat", tiny(json!({"image": image})));
        ns.await_condition("chat", SERVING);
        let message =
            within(60, || ns.await_condition("chat", "MetricsExported=False/EndpointBroken"));
        assert_eq!(message, format!("pod {}: /metrics {fault}", ns.pod_names("chat")[0]));
        ns.await_condition("chat", SERVING);
        ns.await_event("chat", "EndpointBroken", &fault);

        ns.apply("chat", tiny(json!({})));
        ns.await_condition("chat", SELECTED);
    }
}

#[test]
fn the_endpoints_of_a_prefill_pool_are_checked_too() {
    let ns = Namespace::new("pool-endpoints");
    ns.apply("chat", tiny(json!({})));
    ns.await_condition("chat", SERVING);
    let sound = stand_in_image("sound", Some(get(&format!("{}/metrics", ns.url("chat")))));
    let broken = json!({"name": "runtime", "image": stand_in_image("broken", None)});

    let prefill = json!({"podTemplate": {"spec": {"containers": [broken]}}});
    ns.apply("chat", tiny(json!({"image": sound, "prefill": prefill})));
    ns.await_condition("chat", SERVING);
    let message = within(60, || ns.await_condition("chat", "MetricsExported=False/EndpointBroken"));
    let [serving, pool] = ["serve", "prefill"].map(|role| ns.role_pod_names("chat", role));
    assert_eq!(message, format!("pod {}: /metrics answers 404 Not Found", pool[0]));

    ns.apply("chat", tiny(json!({"image": sound, "prefill": {}})));
    ns.await_condition("chat", SERVING);
    ns.await_condition("chat", SELECTED);
    assert_eq!(ns.role_pod_names("chat", "serve"), serving);
}

#[test]
fn a_prometheus_that_selects_by_label_gets_its_labels_or_is_named() {
    let ns = Namespace::new("selectors");
    let by = |key: &str, value: &str| json!({"matchLabels": {key: value}});
    let label =
        |kind: &str, key: &str| ns.kubectl(&format!("get {kind} -o jsonpath={{..labels.{key}}}"));
    let mut selectors = json!({"serviceMonitorSelector": by("release", "stack"), "ruleSelector": by("rules", "yes")});
    ns.scraper("Prometheus", selectors.clone());
    ns.apply("chat", tiny(json!({})));
    assert!(ns.await_condition("chat", SELECTED).contains("Prometheus selectors/main"));
    eventually(
        || [label("servicemonitors", "release"), label("prometheusrules", "rules")],
        ["stack", "yes"],
    );
    ns.await_event("chat", "LabelsAdded", "release=stack to ServiceMonitor chat");
    ns.await_event("chat", "LabelsAdded", "rules=yes to PrometheusRule");

    // The service's own label of that name does not take the monitor from the Prometheus.
    ns.kubectl("label infs/chat release=mine team=search");
    eventually(|| label("servicemonitors", "team"), "search");
    assert_eq!(
        [label("servicemonitors", "release"), label("deployments", "release")],
        ["stack", "mine"]
    );

    // A label that the spec gives is never changed.
    ns.apply("chat", tiny(json!({"monitoring": {"labels": {"release": "other"}}})));
    let message = within(60, || ns.await_condition("chat", NOT_SELECTED));
    assert!(
        message.contains("selectors/main has the serviceMonitorSelector `release=stack`"),
        "{message}"
    );
    ns.apply("chat", tiny(json!({"monitoring": {"labels": {"rules": "no"}}})));
    let message = ns.await_condition("chat", SELECTED);
    assert!(message.ends_with("selectors/main has the ruleSelector `rules=yes`"), "{message}");

    ns.kubectl("delete prometheus/main");
    selectors["serviceMonitorNamespaceSelector"] = by("scraped-by", "agent");
    ns.scraper("PrometheusAgent", selectors);
    let names_selector = || {
        ns.await_condition("chat", NOT_SELECTED).contains("NamespaceSelector `scraped-by=agent`")
    };
    within(60, || eventually(names_selector, true));
    ns.kubectl("label namespace/selectors scraped-by=agent");
    let message = within(60, || ns.await_condition("chat", SELECTED));
    assert!(message.contains("PrometheusAgent selectors/main"), "{message}");
    ns.kubectl("delete prometheusagent/main");
}

pub fn ask(url: &str) {
    let messages =
        json!([{"role": "user", "content": "Say something, and make it long enough for a block."}]);
    chat_stream(url, json!({"messages": messages, "max_tokens": 8, "ignore_eos": true}));
}

#[test]
fn a_real_prometheus_has_every_request_and_the_operator_knows_it() {
    let ns = Namespace::exclusive("scraped");
    let certificate = Certificate::issue("prometheus-tls", &format!("IP:{NODE_IP}"));
    operator::kubectl(&format!(
        "create configmap prometheus-ca --from-file {}",
        certificate.path("ca.crt")
    ));
    let values = format!(
        "prometheus.url={},prometheus.caConfigMap.name=prometheus-ca,\
         prometheus.useServiceAccountToken=true,prometheus.adoptLabels=false",
        Prometheus::url_for_pods()
    );
    let chart = Reconfigured::with(&["--set", &values]);
    let mut spec = tiny(
        json!({"replicas": 2, "monitoring": {"interval": "2s"}, "engine": {"attentionDP": 2}}),
    );
    ns.apply("chat", spec.clone());
    let is_down = || {
        ns.await_condition("chat", "MetricsExported=Unknown/Unverified")
            .contains("cannot query Prometheus")
    };
    eventually(is_down, true);

    let prometheus = Prometheus::start_for_pods(ns.name, "chat", &certificate);
    ns.await_condition("chat", SCRAPED);
    eventually(|| prometheus.value("sum(up)"), Ok(2.0));
    let url = ns.url("chat");
    (0..20).for_each(|_| ask(&url));
    for body in ["{", r#"{"model": "other", "prompt": "a"}"#, r#"{"prompt": "a", "top_p": 7}"#] {
        curl(&["--data", body, &format!("{url}/v1/completions")]).unwrap_err();
    }
    for (query, expected) in [
        ("sum(inferrum_requests_total)", 23.0),
        (r#"sum(inferrum_requests_total{outcome="success", route="chat"})"#, 20.0),
        ("sum(vllm:request_success_total)", 20.0),
        ("sum(vllm:generation_tokens_total)", 160.0),
    ] {
        eventually(|| prometheus.value(query), Ok(expected));
    }

    // A new operator, which would make other pods, changes neither the pods nor the condition.
    let tag =
        "e2e/cluster/innode ctr -n k8s.io images tag localhost/inferrum:dev localhost/inferrum:two";
    run(&Vec::from_iter(tag.split(' ')));
    let condition = || ns.get("infs/chat")["status"]["conditions"][3]["lastTransitionTime"].clone();
    let (pods, since) = (ns.pod_names("chat"), condition());
    let upgrade = [
        "--set",
        &values,
        "--set",
        "runtime.podTemplate.metadata.labels.version=two,runtime.image=localhost/inferrum:two",
    ];
    chart.change(&upgrade);
    let status = || {
        ["upgradePending", "runtimeImage"].map(|field| ns.get("infs/chat")["status"][field].clone())
    };
    eventually(status, [json!(true), json!("localhost/inferrum:dev")]);
    // Nor does scaling, a repair, or a broken spec that is taken back.
    spec["replicas"] = json!(3);
    ns.apply("chat", spec.clone());
    ns.await_condition("chat", SERVING);
    ns.patch("deployment/chat", json!({"spec": {"progressDeadlineSeconds": 77}}));
    eventually(|| ns.get("deployment/chat")["spec"]["progressDeadlineSeconds"].clone(), 3600);
    ns.patch("infs/chat", json!({"spec": {"model": {"uri": "pvc://models/misspelt"}}}));
    ns.await_condition("chat", "Stalled=True/ModelNotFound");
    ns.apply("chat", spec);
    ns.await_condition("chat", SERVING);
    assert!(pods.iter().all(|pod| ns.pod_names("chat").contains(pod)));
    assert!(
        ns.pods("chat")
            .iter()
            .all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0)
    );
    assert_eq!(status(), [json!(true), json!("localhost/inferrum:dev")]);

    // An upgrade that never serves is forgotten when it is taken back.
    chart.change(&[
        "--set",
        &values,
        "--set",
        "runtime.image=localhost/absent:1,runtime.upgrade=Immediate",
    ]);
    ns.await_condition("chat", "Reconciling=True/ImagePullFailed");
    chart.change(&upgrade);
    ns.await_condition("chat", SERVING);
    assert!(pods.iter().all(|pod| ns.pod_names("chat").contains(pod)));

    // Every pod is replaced, and the condition still does not flap.
    chart.change(&[&upgrade[..], &["--set", "runtime.upgrade=Immediate"]].concat());
    eventually(status, [json!(false), json!("localhost/inferrum:two")]);
    ns.await_condition("chat", SERVING);
    assert!(ns.pods("chat").iter().all(|pod| pod["metadata"]["labels"]["version"] == "two"));
    ns.await_condition("chat", SCRAPED);
    assert_eq!(condition(), since);

    // This one scrapes only the operator.
    drop(prometheus);
    let prometheus =
        Prometheus::start_for_pods("inferrum-system", "inferrum-operator", &certificate);
    let message = within(60, || ns.await_condition("chat", "MetricsExported=False/NotScraped"));
    assert!(ns.pod_names("chat").iter().any(|pod| message.ends_with(pod)), "{message}");
    let reported = r#"inferrum_operator_service_condition{namespace="scraped", inferenceservice="chat", status="False", reason="NotScraped"}"#;
    eventually(|| prometheus.value(reported), Ok(1.0));
    for query in [
        "reconciles_total > 0",
        "reconcile_errors_total",
        "reconcile_duration_seconds_sum > 0",
        "leader == 1",
    ] {
        prometheus.value(&format!("inferrum_operator_{query}")).unwrap();
    }
    // With adoption off, a selector that could be met is only named.
    ns.scraper(
        "Prometheus",
        json!({"serviceMonitorSelector": {"matchLabels": {"release": "stack"}}}),
    );
    assert!(ns.await_condition("chat", NOT_SELECTED).contains("`release=stack`"));
    ns.kubectl("label servicemonitor/chat release=stack");
    ns.await_condition("chat", "MetricsExported=False/NotScraped");

    drop(prometheus);
    let _prometheus = Prometheus::start_for_pods(ns.name, "chat", &certificate);
    within(60, || ns.await_condition("chat", SCRAPED));
}
