//! The live PrometheusRule, under `promtool test rules`.

use serde_json::{Value, json};

use crate::support::{Namespace, SETTLED, eventually, run};

/// Prometheus would run this as a template, were it not escaped.
const TEAM: &str = r#"{{ $value }} "a" {{{"#;

/// Each alert; the pod that it blames, if any; and series by the minute, with the pod `a` unless
/// they name one. They are sound for 30 minutes, at fault for 30, and then sound again.
type Story = (&'static str, Option<&'static str>, &'static [(&'static str, &'static str)]);
const STORIES: [Story; 12] = [
    (
        "InferrumPrefillPoolUnused",
        None,
        &[
            (r#"inferrum_remote_prefills_total{outcome="success","#, "0+10x90"),
            (r#"inferrum_remote_prefills_total{outcome="fallback","#, "0+9x29 270+12x29 630+9x30"),
        ],
    ),
    ("InferrumMetricsAbsent", None, &[("inferrum_requests_total{", "0x29 _x30 0x30")]),
    (
        "InferrumMetricsAbsent",
        Some("b"),
        &[
            ("inferrum_requests_total{", "0x90"),
            ("up{", "1x90"),
            (r#"inferrum_requests_total{pod="b","#, "0x29 _x30 0x30"),
            (r#"up{pod="b","#, "1x29 0x29 1x30"),
        ],
    ),
    (
        "InferrumHighErrorRate",
        None,
        &[
            (r#"inferrum_requests_total{outcome="success","#, "0+100x90"),
            (r#"inferrum_requests_total{outcome="rejected","#, "0+900x90"),
            (r#"inferrum_requests_total{outcome="error","#, "0+4x29 120+7x29 330+4x30"),
        ],
    ),
    ("InferrumQueueGrowing", None, &[("vllm:num_requests_waiting{", "10x29 _x5 0+1.3x23 0x30")]),
    ("InferrumQueueGrowing", None, &[("vllm:num_requests_waiting{", "30x29 1024x29 30x30")]),
    // The pool's series neither stand in for the serving pods' nor add to them.
    (
        "InferrumMetricsAbsent",
        None,
        &[
            (r#"inferrum_requests_total{role="serve","#, "0x29 _x30 0x30"),
            (r#"inferrum_requests_total{pod="b",role="prefill","#, "0x90"),
        ],
    ),
    (
        "InferrumQueueGrowing",
        None,
        &[
            (r#"vllm:num_requests_waiting{role="serve","#, "0+0.7x29 21+2x29 0x30"),
            (r#"vllm:num_requests_waiting{pod="b",role="prefill","#, "0+0.7x29 0x60"),
        ],
    ),
    // At first, too few requests for their share to mean anything.
    (
        "InferrumHighErrorRate",
        None,
        &[(r#"inferrum_requests_total{outcome="error","#, "0+0.5x29 15+2x29 75+0.5x30")],
    ),
    (
        "InferrumKVCachePressure",
        Some("a"),
        &[("vllm:kv_cache_usage_perc{", "0.85x29 0.95x29 0.85x30")],
    ),
    (
        "InferrumSlowFirstToken",
        None,
        &[
            (r#"vllm:time_to_first_token_seconds_bucket{le="5","#, "0+97x29 2910+90x29 5610+97x30"),
            (r#"vllm:time_to_first_token_seconds_bucket{le="7.5","#, "0+100x90"),
            (r#"vllm:time_to_first_token_seconds_bucket{le="+Inf","#, "0+100x90"),
        ],
    ),
    (
        "InferrumUnevenRanks",
        Some("a"),
        &[
            (r#"inferrum_rank_requests{rank="0","#, "10x90"),
            (r#"inferrum_rank_requests{rank="1","#, "25x29 35x29 25x30"),
        ],
    ),
];

fn test_of((alert, pod, series): &Story, rules: &[Value], namespace: &str) -> Value {
    let rule = rules.iter().find(|rule| rule["alert"] == *alert).unwrap();
    let mut labels = json!({"namespace": namespace, "inferenceservice": "chat", "team": TEAM, "severity": rule["labels"]["severity"]});
    if let Some(pod) = pod {
        labels["pod"] = json!(pod);
    }
    let inputs = series.iter().flat_map(|(start, values)| {
        let pod = if start.contains("pod=") { "" } else { r#"pod="a","# };
        let series_in =
            |namespace| format!(r#"{start}{pod}namespace="{namespace}",inferenceservice="chat"}}"#);
        // A namesake in another namespace is at fault throughout, and must not count.
        let other = json!({"series": series_in("other"), "values": "0+1000x90"});
        [json!({"series": series_in(namespace), "values": values}), other]
    });
    let firing = json!([{"exp_labels": labels, "exp_annotations": rule["annotations"]}]);
    let checks = [("29m", json!([])), ("58m", firing), ("75m", json!([]))]
        .map(|(time, alerts)| json!({"eval_time": time, "alertname": alert, "exp_alerts": alerts}));
    json!({"interval": "1m", "input_series": inputs.collect::<Vec<_>>(), "alert_rule_test": checks})
}

#[test]
fn every_alert_fires_and_clears_and_none_is_left_at_zero_replicas() {
    let ns = Namespace::portable();
    // Its pod never starts, and need not.
    let unschedulable = json!({"spec": {"nodeSelector": {"no": "such"}}});
    ns.apply(
        "chat",
        json!({"podTemplate": unschedulable, "monitoring": {"alerts": {"labels": {"team": TEAM}}}}),
    );
    let spec = || ns.get("prometheusrules")["items"][0]["spec"].clone();
    eventually(|| spec().is_object(), true);
    let rules = spec()["groups"][0]["rules"].as_array().unwrap().clone();
    for rule in &rules {
        assert!(STORIES.iter().any(|(alert, ..)| rule["alert"] == *alert), "{rule} has no story");
    }

    let [rule_file, test_file] =
        ["rules.json", "rules-test.json"].map(|file| std::env::temp_dir().join(file));
    let tests = STORIES.each_ref().map(|story| test_of(story, &rules, ns.name));
    std::fs::write(&rule_file, spec().to_string()).unwrap();
    std::fs::write(&test_file, json!({"rule_files": [rule_file], "tests": tests}).to_string())
        .unwrap();
    assert!(run(&["promtool", "test", "rules", test_file.to_str().unwrap()]).ends_with("SUCCESS"));

    ns.kubectl("scale infs/chat --replicas 0");
    ns.await_condition("chat", SETTLED);
    assert_eq!(spec(), json!({"groups": [{"name": "inferrum", "rules": []}]}));
}
