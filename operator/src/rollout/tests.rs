use serde_json::{Value, json};

use super::*;
use crate::names::TEMPLATE_ANNOTATION;
use crate::pod::Crash;

const SURGE_WAIT: SignedDuration = SignedDuration::from_secs(300);
const FULL: &str = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu.";

/// It last changed at second 0, and has one GPU.
fn pod(template: &str, state: State) -> Arc<Pod> {
    let requests = vec![("memory".to_owned(), 1e9), ("nvidia.com/gpu".to_owned(), 1.0)];
    Arc::new(Pod { template: template.to_owned(), requests, state, ..Pod::default() })
}

fn ready(template: &str) -> Arc<Pod> {
    pod(template, State::Ready)
}

fn pending(template: &str, message: &str) -> Arc<Pod> {
    pod(template, State::Unschedulable { message: message.to_owned() })
}

/// Of the template `new`, which asks for as much as the old one.
fn deployment(replicas: i32) -> Value {
    let container =
        json!({"name": "a", "resources": {"limits": {"memory": "1G", "nvidia.com/gpu": "1"}}});
    let template = json!({"metadata": {"annotations": {TEMPLATE_ANNOTATION: "new"}}, "spec": {"containers": [container]}});
    json!({
        "metadata": {"generation": 1},
        "spec": {"replicas": replicas, "template": template},
        "status": {"observedGeneration": 1},
    })
}

fn decide(replicas: i32, deployment: Value, pods: &[Arc<Pod>], second: i64) -> (i32, Mode) {
    let deployment = serde_json::from_value(deployment).unwrap();
    let deployment = Some(&deployment);
    let rollout = Rollout { strategy: Strategy::Auto, replicas, template: "new", deployment, pods };
    (rollout.next_replicas(), rollout.mode(SURGE_WAIT, Timestamp::from_second(second).unwrap()))
}

fn mode(replicas: i32, pods: &[Arc<Pod>], second: i64) -> Mode {
    decide(replicas, deployment(replicas), pods, second).1
}

fn unavailable(mode: Mode) -> Value {
    mode.rolling_update()["maxUnavailable"].clone()
}

#[test]
fn auto_waits_and_then_gives_up_one_pod_but_never_the_last() {
    let two = [ready("old"), ready("old"), pending("new", FULL)];
    assert_eq!(mode(2, &two, 299), Mode::AwaitingRoom { left: SignedDuration::from_secs(1) });
    assert_eq!(unavailable(mode(2, &two, 300)), 1);
    assert_eq!(mode(1, &two[1..], 300), Mode::NoRoom);
    assert_eq!(mode(2, &two[1..], 300), Mode::NoRoom);
    assert_eq!(unavailable(mode(5, &two, 300)), 4, "one of the two ready pods stays");
    let apart = [ready("old"), pending("new", "1 node(s) didn't match pod anti-affinity rules")];
    assert_eq!(mode(1, &apart, 300), Mode::NoRoom);
}

#[test]
fn an_old_pod_that_serves_nothing_goes_first_unless_it_may_be_restarting() {
    let crashed = |restarts| {
        let state = State::Crashed(Crash { restarts, ..Crash::default() });
        let changed = Timestamp::from_second(900).unwrap();
        [
            Arc::new(Pod { changed, ..(*pod("old", state)).clone() }),
            pending("new", FULL),
            ready("new"),
        ]
    };
    assert_eq!(unavailable(mode(1, &crashed(1)[..2], 999)), 0);
    assert_eq!(unavailable(mode(2, &crashed(1), 999)), 0);
    assert_eq!(mode(1, &crashed(1)[..2], 1200), Mode::Replace);
    assert_eq!(mode(1, &crashed(3)[..2], 901), Mode::Replace);
    assert_eq!(mode(2, &crashed(3), 901), Mode::Replace);
}

#[test]
fn no_pod_is_given_up_where_that_would_not_help() {
    let elsewhere = "0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector.";
    for third in [pending("new", elsewhere), pending("old", FULL), pod("new", State::Loading)] {
        assert_eq!(mode(2, &[ready("old"), ready("old"), third], 999), Mode::Surge);
    }
    assert_eq!(mode(3, &[ready("new"), ready("new"), pending("new", FULL)], 999), Mode::Surge);
}

#[test]
fn only_what_an_old_pod_frees_enough_of_is_made_room_for() {
    let quota = "pods \"a\" is forbidden: exceeded quota: q, requested: requests.nvidia.com/gpu=1";
    for (resource, amount, refusal, given_up) in [
        ("nvidia.com/gpu", "1", quota, 1),
        ("nvidia.com/gpu", "8", quota, 0),
        ("nvidia.com/gpu", "8", FULL, 0),
        ("memory", "400Gi", "1 Insufficient memory", 0),
        ("memory", "2G", FULL, 1),
        ("cpu", "900", "1 Insufficient cpu", 0),
    ] {
        let (mut deployment, mut pods) = (deployment(2), vec![ready("old"), ready("old")]);
        deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]
            [resource] = json!(amount);
        if refusal == quota {
            let since = "1970-01-01T00:00:00Z";
            deployment["status"]["conditions"] = json!([{"type": "ReplicaFailure", "status": "True", "message": quota, "lastTransitionTime": since}]);
        } else {
            pods.push(pending("new", refusal));
        }
        assert_eq!(
            unavailable(decide(2, deployment, &pods, 300).1),
            given_up,
            "{resource} {amount}"
        );
    }
}

#[test]
fn the_minimum_of_ready_pods_outlasts_scaling_and_ends_with_its_rollout() {
    let decided = mode(3, &[ready("old"), ready("old"), ready("old"), pending("new", FULL)], 300);
    let later = |replicas, pods: &[Arc<Pod>]| {
        let mut deployment = deployment(replicas);
        deployment["metadata"]["annotations"] = json!({MIN_READY_ANNOTATION: decided.annotation()});
        decide(replicas, deployment, pods, 999).1
    };
    let midway = [ready("old"), ready("old"), pending("new", FULL)];
    assert_eq!(later(3, &midway), decided);
    assert_eq!([2, 4, 9].map(|replicas| unavailable(later(replicas, &midway))), [1, 2, 7]);
    assert_eq!(later(1, &midway), Mode::NoRoom);
    let with_more_nodes = [ready("old"), ready("old"), ready("new"), ready("new"), ready("new")];
    assert_eq!(unavailable(later(5, &with_more_nodes)), 1);
    assert_eq!(later(3, &[ready("new"), pod("old", State::Stopping)]), Mode::Surge);
}

#[test]
fn while_only_old_pods_serve_the_count_falls_one_seen_step_at_a_time() {
    let broken = [ready("old"), pod("new", State::Loading)];
    let next = |wanted, deployment, pods: &[Arc<Pod>]| decide(wanted, deployment, pods, 0).0;
    assert_eq!([0, 1, 4, 5, 9].map(|wanted| next(wanted, deployment(5), &broken)), [0, 4, 4, 5, 9]);
    let mut unseen = deployment(5);
    unseen["metadata"]["generation"] = json!(2);
    assert_eq!(next(1, unseen, &broken), 5);
    assert_eq!(next(1, deployment(5), &[ready("old"), ready("new")]), 1);
    assert_eq!(next(1, deployment(5), &[ready("old")]), 1);
}
