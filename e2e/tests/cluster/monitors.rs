//! The monitor's settings, the dashboards, and scrapers that the operator can see only in part.

use serde_json::{Value, json};

use crate::metrics::ask;
use crate::support::{Namespace, Prometheus, SERVING, dashboard, eventually, operator, tiny};

const SELECTED: &str = "MetricsExported=True/Selected";
const UNVERIFIED: &str = "MetricsExported=Unknown/Unverified";

#[test]
fn the_dashboards_have_data_under_the_lowest_limits_and_the_examples_relabelings() {
    let ns = Namespace::new("dashboards");
    let mut monitoring = ns.example("monitoring.yaml")["monitoring"].take();
    ns.apply("meshed", json!({"replicas": 0, "monitoring": monitoring}));
    let endpoint = || ns.get("servicemonitor/meshed")["spec"]["endpoints"][0].clone();
    eventually(|| endpoint()["tlsConfig"].clone(), monitoring["tlsConfig"].take());
    assert_eq!(endpoint()["scheme"], monitoring["scheme"].take());

    for (field, value) in [
        ("interval", json!("1s")),
        ("sampleLimit", json!(1000)),
        ("labelLimit", json!(30)),
        ("labelNameLengthLimit", json!(50)),
        ("labelValueLengthLimit", json!(253)),
    ] {
        monitoring[field] = value;
    }
    let model = json!({"name": "m".repeat(253)});
    ns.apply(
        "chat",
        tiny(json!({"model": model, "monitoring": monitoring, "engine": {"attentionDP": 2}})),
    );
    ns.await_condition("chat", SELECTED);
    eventually(|| operator::kubectl("get servicemonitors --output name").lines().count(), 1);
    let prometheus = Prometheus::start_with_operator(ns.name, "chat");
    eventually(|| prometheus.value(r#"inferrum_ready{node="node1"}"#), Ok(1.0));
    assert_eq!(prometheus.values("nv_trt_llm_request_metrics"), Ok(vec![]));

    let url = ns.url("chat");
    (0..20).for_each(|_| ask(&url));
    let queries = dashboard::queries(ns.name, "1h");
    assert!(queries.len() >= 35);
    for (_, query) in &queries {
        let has_data =
            |values: Vec<f64>| !values.is_empty() && values.iter().all(|it| it.is_finite());
        eventually(|| (query, prometheus.values(query).map(has_data)), (query, Ok(true)));
    }
}

#[test]
fn a_prometheus_without_rights_is_named_and_a_scraper_that_cannot_be_seen_is_not_denied() {
    let ns = Namespace::exclusive("rights");
    let selectors = json!({"serviceMonitorSelector": {}, "serviceAccountName": "prometheus-k8s"});
    ns.scraper("Prometheus", selectors);
    ns.apply("chat", tiny(json!({"monitoring": {"interval": "1s"}})));
    ns.await_condition("chat", SERVING);
    let message = ns.await_condition("chat", "MetricsExported=False/CannotScrape");
    let right = "rights/prometheus-k8s may not list pods, services, endpoints in rights";
    assert!(message.contains(right), "{message}");
    ns.kubectl("create rolebinding k8s --role discovery --serviceaccount rights:prometheus-k8s");
    ns.await_condition("chat", SELECTED);

    ns.scraper("Prometheus", json!({"serviceMonitorSelector": {"matchLabels": {}}, "replicas": 0}));
    ns.await_condition("chat", "MetricsExported=False/CannotScrape");
    let _unseen = Prometheus::start(ns.name, "chat");
    let message = ns.await_condition("chat", "MetricsExported=Unknown/OtherScraper");
    assert!(message.contains("cannot see scrapes the pods"), "{message}");

    ns.kubectl("delete prometheus/main");
    eventually(|| ns.await_condition("chat", UNVERIFIED).contains("no Prometheus object"), true);
}

#[test]
fn a_shard_gets_no_absence_alert_and_a_thanos_ruler_no_label() {
    let ns = Namespace::new("shards");
    let scope = |operator| json!({"matchExpressions": [{"key": "scope", "operator": operator, "values": ["leaf"]}]});
    ns.scraper(
        "Prometheus",
        json!({"shards": 2, "serviceMonitorSelector": {}, "ruleSelector": scope("In")}),
    );
    let unschedulable = json!({"podTemplate": {"spec": {"nodeSelector": {"no": "such"}}}});
    ns.apply("chat", unschedulable);
    let rule = || {
        let rule = ns.get("prometheusrules")["items"][0].clone();
        (
            rule["metadata"]["labels"]["scope"].clone(),
            rule["spec"].to_string().contains("absent_over_time"),
        )
    };
    eventually(rule, (json!("leaf"), false));

    ns.apply_object(
        "monitoring.coreos.com/v1",
        "ThanosRuler",
        "main",
        json!({"ruleSelector": scope("NotIn")}),
    );
    // A rule that has the label keeps it, so this looks at a new one.
    let anew = || {
        ns.kubectl("delete prometheusrules --all");
        eventually(|| ns.get("prometheusrules")["items"][0].is_object(), true);
        rule()
    };
    eventually(anew, (Value::Null, true));
    ns.kubectl("delete thanosruler/main");
}
