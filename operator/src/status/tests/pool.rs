use super::*;

fn ready(count: i32) -> Observed {
    deployment(count, pods(count, count, count))
}

fn with_pool(serve: Observed, pool: Observed) -> InferenceServiceStatus {
    status_of(Roles { serve, prefill: Some(pool) }, &InferenceServiceStatus::default(), 0)
}

#[test]
fn ready_waits_for_both_roles_and_reports_the_worse() {
    let loading = || running_since(0, Value::Null);
    let starting = || deployment(1, pods(1, 1, 0));
    let missing = || last_words("ModelNotFound: a/b");
    let load = "a pod is fetching or loading the model; 0 of 1 pods are ready";
    let pool_load = format!("prefill pool: {load}");
    for (serve, pool, expected, message) in [
        (
            ready(2),
            ready(1),
            "Ready/Serving",
            "2 of 2 pods are ready; prefill pool: 1 of 1 pods are ready",
        ),
        (
            ready(1),
            ready(0),
            "Ready/Serving",
            "1 of 1 pods are ready; prefill pool: no pods are wanted",
        ),
        (
            ready(0),
            ready(0),
            "Ready/ScaledToZero",
            "no pods are wanted; prefill pool: no pods are wanted",
        ),
        (ready(1), starting(), "Reconciling/Progressing", "prefill pool: 0 of 1 pods are ready"),
        (starting(), ready(1), "Reconciling/Progressing", "0 of 1 pods are ready"),
        (starting(), loading(), "Reconciling/Loading", &pool_load),
        (loading(), loading(), "Reconciling/Loading", load),
        (
            loading(),
            unscheduled("full"),
            "Reconciling/Unschedulable",
            "prefill pool: pod chat-1: full",
        ),
        (unscheduled("full"), missing(), "Stalled/ModelNotFound", "prefill pool: pod chat-1: a/b"),
        (missing(), missing(), "Stalled/ModelNotFound", "pod chat-1: a/b"),
    ] {
        let conditions = with_pool(serve, pool).conditions;
        let held = conditions.iter().find(|condition| condition.status == "True").unwrap();
        assert_eq!(format!("{}/{}", held.type_, held.reason), expected);
        assert_eq!(held.message, message);
    }
}

#[test]
fn the_pool_shows_in_no_field_but_a_pending_upgrade() {
    let fields = |status| InferenceServiceStatus { conditions: Vec::new(), ..status };
    assert_eq!(fields(with_pool(ready(2), ready(5))), fields(first_status(&ready(2))));
    let outdated = Observed { upgrade_pending: true, ..ready(1) };
    assert_eq!(with_pool(ready(1), outdated).upgrade_pending, Some(true));
}

#[test]
fn the_api_servers_first_refusal_of_the_pool_stands() {
    let refused = |field: &str| Observed {
        problem: Some(Problem::Invalid(field.to_owned())),
        ..Observed::default()
    };
    let first = with_pool(ready(1), refused("a"));
    assert_eq!(first.conditions[0].message, "prefill pool: a");
    let later = Roles { serve: ready(1), prefill: Some(refused("b")) };
    assert_eq!(status_of(later, &first, 60), first);
}
