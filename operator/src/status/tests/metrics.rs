use super::*;
use crate::selection::Selection;
use crate::status::metrics::metrics;
use crate::verify::{Endpoint, Evidence, Samples, Scrapes};

type Pods<'a> = &'a [(Endpoint, Option<Samples>)];

fn selected() -> Result<Selection, Problem> {
    Ok(Selection::Selected("Prometheus a/b".to_owned()))
}

fn missed() -> Result<Selection, Problem> {
    Ok(Selection::Missed("`release=x`".to_owned()))
}

fn blocked() -> Result<Selection, Problem> {
    Ok(Selection::Blocked("it may not list pods".to_owned()))
}

fn monitoring(monitor: Result<Selection, Problem>, pods: Pods) -> Monitoring {
    let pods = pods.iter().cloned().enumerate();
    let pods = pods.map(|(index, (endpoint, samples))| {
        (format!("chat-{index}"), Evidence { endpoint, samples, ..Evidence::default() })
    });
    Monitoring {
        monitor,
        rule: None,
        pods: pods.collect(),
        uses_tls: false,
        is_transient_failure: false,
    }
}

fn text(found: Finding<Truth>) -> String {
    format!("{:?}/{}: {}", found.state, found.reason, found.message)
}

#[test]
fn every_reason_has_its_evidence() {
    use {
        Endpoint::*,
        Samples::{Fresh, Stale, Unreadable},
    };
    let no_crd = || Err(Problem::KindUnavailable(Box::new(Kind::ServiceMonitor.resource())));
    let unknown = || Ok(Selection::Unknown("forbidden".to_owned()));
    let (cut_off, not_found) =
        (|| Unreachable("refused".to_owned()), || Failing("answers 404".to_owned()));
    let cases: [(_, Pods, _, _); 21] = [
        (selected(), &[(Good, None), (Pending, None)], "True/Selected", "Prometheus a/b"),
        (
            selected(),
            &[(cut_off(), Some(Fresh)), (Good, Some(Samples::Pending))],
            "True/Scraped",
            "",
        ),
        (no_crd(), &[(not_found(), Some(Fresh))], "True/Scraped", ""),
        (missed(), &[(Good, Some(Fresh))], "True/Scraped", ""),
        (no_crd(), &[(Good, None)], "False/ServiceMonitorUnavailable", "no ServiceMonitor CRD"),
        (no_crd(), &[], "Unknown/NoReadyPods", "no ServiceMonitor CRD"),
        (blocked(), &[(Good, None)], "False/CannotScrape", "may not list pods"),
        (missed(), &[(Good, None)], "False/NotSelected", "`release=x`"),
        (missed(), &[(Pending, None)], "Unknown/Unverified", "`release=x`"),
        (missed(), &[(Good, Some(Samples::Pending))], "Unknown/Unverified", "`release=x`"),
        (missed(), &[(Good, Some(Stale))], "False/NotSelected", "`release=x`"),
        (
            unknown(),
            &[(cut_off(), None), (not_found(), None)],
            "False/EndpointBroken",
            "chat-1: /metrics answers 404",
        ),
        (selected(), &[(not_found(), Some(Stale))], "False/EndpointBroken", "404"),
        (
            selected(),
            &[(Lacking("vllm:a"), Some(Fresh))],
            "False/EndpointBroken",
            "chat-0: /metrics lacks vllm:a",
        ),
        (unknown(), &[(Good, Some(Fresh)), (Good, Some(Stale))], "False/NotScraped", "chat-1"),
        (selected(), &[], "Unknown/NoReadyPods", ""),
        (selected(), &[(Pending, None)], "Unknown/Unverified", "waiting"),
        (selected(), &[(Good, Some(Samples::Pending))], "Unknown/Unverified", "waiting"),
        (selected(), &[(Good, None), (cut_off(), None)], "Unknown/Unverified", "chat-1: refused"),
        (selected(), &[(Good, Some(Unreadable("403".to_owned())))], "Unknown/Unverified", "403"),
        (unknown(), &[(Good, None)], "Unknown/Unverified", "forbidden"),
    ];
    for (monitor, pods, reason, detail) in cases {
        let found = text(metrics(&monitoring(monitor, pods), None));
        assert!(found.starts_with(reason) && found.contains(detail), "{pods:?}: {found}");
    }
}

#[test]
fn a_verdict_outlasts_a_new_pod_and_a_new_operator_but_not_new_evidence() {
    let (unchecked, unqueried) =
        ((Endpoint::Pending, None), (Endpoint::Good, Some(Samples::Pending)));
    let fresh = (Endpoint::Good, Some(Samples::Fresh));
    let lacking = (Endpoint::Lacking("a"), Some(Samples::Pending));
    for (before, monitor, pods, after) in [
        ("Selected", selected(), vec![unchecked.clone()], "Selected"),
        ("Selected", missed(), vec![unchecked.clone()], "Unverified"),
        ("Selected", missed(), vec![(Endpoint::Good, None)], "NotSelected"),
        ("NotSelected", missed(), vec![unchecked.clone()], "NotSelected"),
        ("NotSelected", missed(), vec![], "NotSelected"),
        ("Selected", selected(), vec![], "NoReadyPods"),
        ("Scraped", missed(), vec![unqueried.clone()], "Scraped"),
        ("Scraped", selected(), vec![lacking], "EndpointBroken"),
        ("NotScraped", selected(), vec![unqueried.clone(), fresh.clone()], "NotScraped"),
        ("NotScraped", selected(), vec![fresh.clone(), unqueried], "NotScraped"),
        ("NotScraped", selected(), vec![fresh], "Scraped"),
        (
            "EndpointBroken",
            selected(),
            vec![unchecked.clone(), (Endpoint::Good, None)],
            "EndpointBroken",
        ),
        ("EndpointBroken", selected(), vec![(Endpoint::Good, None)], "Selected"),
    ] {
        let previous = json!({"type": "", "status": "", "reason": before, "message": "pod chat-0",
                "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let previous = serde_json::from_value(previous).unwrap();
        assert_eq!(
            metrics(&monitoring(monitor, &pods), Some(&previous)).reason.to_string(),
            after,
            "{before} {pods:?}"
        );
    }
}

#[test]
fn a_rollout_keeps_a_false_verdict_and_a_transient_failure_any() {
    let previous = |reason| {
        let time = "2026-01-01T00:00:00Z";
        serde_json::from_value(json!({"type": "", "status": "", "reason": reason, "message": "pod gone", "lastTransitionTime": time})).unwrap()
    };
    let replaced = monitoring(selected(), &[(Endpoint::Good, Some(Samples::Pending))]);
    assert_eq!(metrics(&replaced, Some(&previous("NotScraped"))).reason.to_string(), "NotScraped");

    let mut unanswered =
        monitoring(Err(Problem::NoAnswer { object: String::new() }), &[(Endpoint::Good, None)]);
    assert_eq!(
        metrics(&unanswered, Some(&previous("Selected"))).reason.to_string(),
        "ServiceMonitorUnavailable"
    );
    unanswered.is_transient_failure = true;
    assert_eq!(metrics(&unanswered, Some(&previous("Selected"))).reason.to_string(), "Selected");
}

#[test]
fn samples_without_our_label_are_mentioned() {
    let mut monitoring = monitoring(missed(), &[(Endpoint::Good, Some(Samples::Fresh))]);
    monitoring.pods[0].1.is_unlabelled = true;
    assert!(metrics(&monitoring, None).message.contains("without the label inferenceservice"));
}

#[test]
fn alerts_that_nothing_loads_are_mentioned() {
    let monitoring =
        Monitoring { rule: Some(missed()), ..monitoring(selected(), &[(Endpoint::Good, None)]) };
    let found = text(metrics(&monitoring, None));
    assert!(
        found.starts_with("True/") && found.ends_with("selects the alerts: `release=x`"),
        "{found}"
    );
}

#[test]
fn pods_that_something_scrapes_are_not_said_to_be_unscraped() {
    let no_crd = Err(Problem::KindUnavailable(Box::new(Kind::ServiceMonitor.resource())));
    for monitor in [missed(), blocked(), no_crd] {
        let mut monitoring = monitoring(monitor, &[(Endpoint::Good, None)]);
        assert_eq!(metrics(&monitoring, None).state, Truth::False);
        monitoring.pods[0].1.scrapes = Scrapes::Arriving;
        assert!(text(metrics(&monitoring, None)).starts_with("Unknown/OtherScraper: something"));
    }
}

#[test]
fn pods_that_cannot_be_read_may_have_a_scraper_that_cannot_be_seen() {
    let unreadable = (Endpoint::Unreachable("timed out".to_owned()), None);
    for pods in [vec![unreadable.clone()], vec![unreadable, (Endpoint::Pending, None)]] {
        let found = metrics(&monitoring(missed(), &pods), None);
        assert_eq!((found.state, found.reason), (Truth::Unknown, Reason::Unverified));
        assert!(found.message.contains("no Prometheus selects"), "{}", found.message);
    }
}

#[test]
fn a_monitor_with_tls_is_believed_only_once_a_scrape_has_come() {
    let mut monitoring =
        Monitoring { uses_tls: true, ..monitoring(selected(), &[(Endpoint::Good, None)]) };
    assert_eq!(metrics(&monitoring, None).reason, Reason::Unverified);
    monitoring.pods[0].1.scrapes = Scrapes::Arriving;
    assert_eq!(metrics(&monitoring, None).reason, Reason::Selected);
}

/// Follows one service through its states: what each ready pod says, and the reason that follows.
fn assert_reasons(monitor: Result<Selection, Problem>, states: &[(&[Scrapes], &str)]) {
    let mut previous = InferenceServiceStatus::default();
    for (step, (scrapes, expected)) in states.iter().enumerate() {
        let pods = vec![(Endpoint::Good, None); scrapes.len()];
        let mut monitoring = monitoring(monitor.clone(), &pods);
        for ((_, evidence), scrapes) in monitoring.pods.iter_mut().zip(*scrapes) {
            evidence.scrapes = *scrapes;
        }
        let roles = Roles { serve: Observed::default(), prefill: None };
        previous = Observation { monitoring, ..observation(roles, 0) }.status(OWNER, &previous);
        let found = find(&previous, METRICS_EXPORTED).unwrap();
        assert_eq!(format!("{}/{}", found.status, found.reason), *expected, "step {step}");
    }
}

#[test]
fn a_prometheus_that_selects_is_believed_only_until_a_scrape_is_overdue() {
    use Scrapes::*;
    assert_reasons(
        selected(),
        &[
            (&[Unknown], "True/Selected"),
            (&[Overdue], "Unknown/ScrapeOverdue"),
            (&[Unknown], "Unknown/ScrapeOverdue"),
            (&[Arriving], "True/Selected"),
            (&[Arriving, Unknown], "True/Selected"),
            (&[Arriving, Overdue], "Unknown/ScrapeOverdue"),
        ],
    );
}

#[test]
fn a_scraper_that_cannot_be_seen_is_not_denied_in_a_rollout_or_without_pods() {
    use Scrapes::*;
    assert_reasons(
        missed(),
        &[
            (&[], "Unknown/NoReadyPods"),
            (&[Arriving], "Unknown/OtherScraper"),
            (&[Unknown], "Unknown/OtherScraper"),
            (&[], "Unknown/OtherScraper"),
            (&[Unknown], "Unknown/OtherScraper"),
            (&[Overdue], "False/NotSelected"),
        ],
    );
}
