use super::*;

fn rules(fields: Value, view: View) -> Vec<Value> {
    let rule = prometheus_rule(OWNER, &spec_with(fields), &settings(), view).unwrap();
    rule.manifest["spec"]["groups"][0]["rules"].as_array().unwrap().clone()
}

fn operator_rules(has_alerts: bool, view: View) -> Vec<Value> {
    let service = serde_json::from_value(json!({"name": "op", "namespace": "system", "uid": "1"}));
    let rule = operator_rule(&service.unwrap(), &settings(), has_alerts, view).unwrap();
    rule.manifest["spec"]["groups"][0]["rules"].as_array().unwrap().clone()
}

fn text(rule: &Value, pointer: &str) -> String {
    rule.pointer(pointer).unwrap().as_str().unwrap().to_owned()
}

#[test]
fn alerts_can_be_off_are_quiet_at_zero_and_span_four_scrapes() {
    assert!(rendered(json!({"monitoring": {"alerts": {"enabled": false}}})).rule.is_none());
    assert!(operator_rules(false, View::AllTargets).is_empty());
    assert!(rules(json!({"replicas": 0}), View::AllTargets).is_empty());
    for (interval, window) in [("500ms", "[300s]"), ("1m30s", "[360s]"), ("1h", "[14400s]")] {
        let all = json!(rules(json!({"monitoring": {"interval": interval}}), View::AllTargets));
        let expressions =
            String::from_iter(all.as_array().unwrap().iter().map(|it| text(it, "/expr")));
        assert_eq!(expressions.matches('[').count(), expressions.matches(window).count());
        assert!(expressions.contains(window));
    }
}

#[test]
fn every_alert_has_its_value_and_links_to_a_section_of_the_runbook() {
    let runbook = include_str!("../../../../docs/runbook.md");
    for rule in
        [rules(json!({}), View::AllTargets), operator_rules(true, View::AllTargets)].concat()
    {
        let name = text(&rule, "/alert");
        assert!(runbook.contains(&format!("\n## {name}\n")), "{name}");
        let link = format!("https://wiki.example/inferrum#{}", name.to_lowercase());
        assert_eq!(text(&rule, "/annotations/runbook_url"), link);
        assert!(text(&rule, "/annotations/description").contains("$value"), "{name}");
    }
}

#[test]
fn a_shard_gets_no_alert_that_fires_for_lack_of_a_series() {
    let fires_on_absence = |view| {
        let all = [rules(json!({}), view), operator_rules(true, view)].concat();
        let expressions = all.iter().map(|rule| text(rule, "/expr"));
        expressions.filter(|it| it.contains("absent") || it.contains("vector(")).count()
    };
    assert_eq!([View::AllTargets, View::OneShard].map(fires_on_absence), [4, 0]);
}

#[test]
fn each_threshold_changes_one_alert() {
    let plain = rules(json!({}), View::AllTargets);
    for (threshold, alert, expected) in [
        ("noReadyPodSeconds", "InferrumNoReadyPod", r#""for":"77s""#),
        ("shedPercent", "InferrumSheddingLoad", "> 0.77 "),
        ("errorPercent", "InferrumHighErrorRate", "> 0.77 "),
        ("queuedRequests", "InferrumQueueGrowing", "> 77)"),
        ("kvCachePercent", "InferrumKVCachePressure", "> 0.77"),
        ("firstTokenSeconds", "InferrumSlowFirstToken", "> 77"),
    ] {
        let spec = json!({"monitoring": {"alerts": {"thresholds": {threshold: 77}}}});
        let mut changed = rules(spec, View::AllTargets);
        changed.retain(|rule| !plain.contains(rule));
        assert!(changed.len() == 1 && changed[0]["alert"] == alert, "{changed:?}");
        assert!(changed[0].to_string().contains(expected), "{}", changed[0]);
    }
}

#[test]
fn no_relabeling_may_drop_a_series_of_the_runtime_that_an_alert_reads() {
    let crd =
        json!(<inferrum_crds::InferenceService as kube::CustomResourceExt>::crd()).to_string();
    for expression in rules(json!({}), View::AllTargets).iter().map(|rule| text(rule, "/expr")) {
        let names =
            expression.split('{').rev().skip(1).filter_map(|it| it.rsplit(['(', ' ']).next());
        for name in names.filter(|name| *name != "up" && !name.starts_with("inferrum_operator_")) {
            assert!(crd.contains(&format!("'{name}'.matches")), "{name}");
        }
    }
}
