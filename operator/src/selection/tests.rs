use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

use super::*;

fn filter(selector: Value) -> Filter {
    let selector: Option<LabelSelector> = serde_json::from_value(selector).unwrap();
    let objects = selector.map(|selector| selector.try_into().unwrap());
    Filter { field: "serviceMonitor", objects, namespaces: None, admitted: None }
}

fn release(name: &str) -> Filter {
    filter(json!({"matchLabels": {"release": name}}))
}

fn expression(key: &str, operator: &str, values: &[&str]) -> Filter {
    filter(json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]}))
}

fn place(filters: &[Filter], adopted: Value) -> (Value, Selection) {
    let labels = Labels::from([("team".to_owned(), "search".to_owned())]);
    let candidate =
        Candidate { namespace: "ns", labels, adopted: serde_json::from_value(adopted).unwrap() };
    let named = ["a", "b"].into_iter().zip(filters);
    let prospects = named.map(|(name, filter)| Prospect { name, filter, may_adopt: true });
    let (added, selection) = candidate.place(&prospects.collect::<Vec<_>>());
    (json!(added), selection)
}

#[test]
fn labels_are_added_only_where_nothing_selects_and_they_would_help() {
    let elsewhere = Filter { admitted: Some(BTreeSet::new()), ..release("far") };
    for (filters, added, by) in [
        (vec![filter(json!({}))], json!({}), "a"),
        (vec![release("x"), expression("team", "In", &["search"])], json!({}), "b"),
        (vec![release("x"), release("y")], json!({"release": "x"}), "a"),
        (vec![elsewhere, release("y")], json!({"release": "y"}), "b"),
        (vec![expression("team", "DoesNotExist", &[]), release("y")], json!({"release": "y"}), "b"),
        (vec![expression("tier", "In", &["b", "a"])], json!({"tier": "a"}), "a"),
        (vec![expression("tier", "Exists", &[])], json!({"tier": "true"}), "a"),
    ] {
        assert_eq!(
            place(&filters, json!({})),
            (added, Selection::Selected(by.to_owned())),
            "{filters:?}"
        );
    }
}

#[test]
fn labels_stay_while_a_scraper_needs_them() {
    let before = json!({"release": "y"});
    assert_eq!(place(&[filter(json!({})), release("y")], before.clone()).0, before);
    assert_eq!(place(&[release("x"), release("y")], before.clone()).0, before);
    assert_eq!(place(&[release("x")], before.clone()).0, json!({"release": "x"}));
    assert_eq!(place(&[filter(json!({}))], before).0, json!({}));
}

#[test]
fn a_miss_names_its_selector() {
    let closed = Filter { admitted: Some(BTreeSet::new()), ..release("x") };
    let labelled = Filter { namespaces: release("ns").objects, ..closed.clone() };
    for (filters, adopted, expected) in [
        (vec![], json!({}), "no Prometheus object"),
        (vec![release("x")], Value::Null, "a has the serviceMonitorSelector `release=x`"),
        (
            vec![expression("team", "In", &["ads"])],
            json!({}),
            "serviceMonitorSelector `team in (ads)`",
        ),
        (vec![filter(Value::Null)], json!({}), "a has no serviceMonitorSelector"),
        (vec![closed], json!({}), "a has no serviceMonitorNamespaceSelector"),
        (vec![labelled], json!({}), "serviceMonitorNamespaceSelector `release=ns`, which misses"),
    ] {
        let (added, Selection::Missed(message)) = place(&filters, adopted) else {
            panic!("{filters:?}")
        };
        assert!(added == json!({}) && message.contains(expected), "{message}");
    }
}

fn scraper(name: &str, monitors: Option<Filter>, rules: Option<Filter>) -> Scraper {
    Scraper { name: name.to_owned(), monitors, rules, ..Scraper::default() }
}

#[test]
fn rules_go_to_the_prometheus_that_has_the_metrics() {
    let scrapers = [
        scraper("a", Some(release("a")), Some(release("a"))),
        scraper("b", Some(release("b")), Some(release("b"))),
        scraper("agent", Some(release("agent")), None),
    ];
    let prospects = |release: &str| {
        let monitor = Labels::from([("release".to_owned(), release.to_owned())]);
        let prospects = rule_prospects(&scrapers, "ns", &monitor);
        prospects.iter().map(|it| (it.name, it.may_adopt)).collect::<Vec<_>>()
    };
    assert_eq!(prospects("b"), [("b", true)]);
    assert_eq!(prospects("agent"), [("a", false), ("b", false)]);
}

#[test]
fn a_rule_that_a_thanos_ruler_selects_gets_no_label() {
    let scope = |operator| Some(expression("scope", operator, &["leaf-prometheus"]));
    let scrapers = [
        scraper("leaf", Some(filter(json!({}))), scope("In")),
        scraper("ruler", None, scope("NotIn")),
    ];
    let rule = Candidate { namespace: "ns", labels: Labels::new(), adopted: Some(Labels::new()) };
    let place = |scrapers| rule.place(&rule_prospects(scrapers, "ns", &Labels::new()));
    assert_eq!(place(&scrapers), (Labels::new(), Selection::Selected("ruler".to_owned())));
    assert_eq!(place(&scrapers[..1]).0["scope"], "leaf-prometheus");
}
