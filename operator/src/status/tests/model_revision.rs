use super::*;
use crate::pod::Pod;
use crate::verify::{Endpoint, Evidence};

/// Of a finished rollout. The pods became ready at second 0, -1 and so on, and None is one that the
/// operator has yet to read.
fn status_with(
    pinned: Option<&str>,
    served: &[Option<&str>],
    previous: &InferenceServiceStatus,
    second: i64,
) -> InferenceServiceStatus {
    let pod = |(index, revision): (usize, &Option<&str>)| {
        let mut pod = Pod { changed: at(-(index as i64)).0, ..Pod::default() };
        pod.metadata.name = Some(format!("chat-{index}"));
        let evidence = Evidence {
            model_revision: revision.map(str::to_owned),
            endpoint: if revision.is_some() { Endpoint::Good } else { Endpoint::Pending },
            ..Evidence::default()
        };
        (Arc::new(pod), evidence)
    };
    let revisions = ModelRevisions {
        can_pin: true,
        pinned: pinned.map(str::to_owned),
        problem: None,
        pods: served.iter().enumerate().map(pod).collect(),
    };
    let roles = Roles { serve: deployment(2, pods(2, 2, 2)), prefill: None };
    Observation { revisions, ..observation(roles, second) }.status(OWNER, previous)
}

#[test]
fn a_pod_that_serves_another_revision_stalls_the_service() {
    let (a, b) = (Some("aa"), Some("bb"));
    for (pinned, served, second, revision, expected) in [
        (a, [a, a], 0, a, "Serving: "),
        (a, [None, a], 0, a, "Serving: "),
        (a, [b, a], 0, a, "MixedModelRevisions: pod chat-0 serves the revision bb, not aa"),
        (a, [b, b], 0, a, "MixedModelRevisions: pod chat-0 serves the revision bb, not aa"),
        (None, [a, b], 0, b, "MixedModelRevisions: pod chat-0 serves the revision aa, not bb"),
        (None, [None, None], 4, None, "Progressing: recording the commit"),
        (None, [None, None], 5, None, "Serving: "),
    ] {
        let status = status_with(pinned, &served, &InferenceServiceStatus::default(), second);
        let ready = format!("{}: {}", status.conditions[0].reason, status.conditions[0].message);
        assert!(ready.starts_with(expected), "{ready}");
        assert_eq!(status.model_revision.as_deref(), revision);
    }
}

#[test]
fn a_new_operator_changes_nothing_before_it_has_read_the_pods() {
    let mixed =
        status_with(None, &[Some("aa"), Some("bb")], &InferenceServiceStatus::default(), 60);
    assert_eq!(status_with(None, &[None, None], &mixed, 90), mixed);
    assert_eq!(status_with(None, &[Some("bb"); 2], &mixed, 90).conditions[0].reason, "Serving");
}

#[test]
fn the_pods_of_a_deleted_service_of_the_same_name_are_not_asked_for_the_commit() {
    let pod = |name: &str, created: i64| {
        let pod = json!({
            "metadata": {"name": name, "creationTimestamp": at(created)},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        Arc::new(serde_json::from_value::<Pod>(pod).unwrap())
    };
    let own = |observed: Observed| {
        let observed = Observed { pods: vec![pod("earlier", 9), pod("later", 10)], ..observed };
        Vec::from_iter(observed.own_ready_pods().iter().map(|pod| pod.name().to_owned()))
    };
    let counting = |ready: i32| {
        let mut observed = deployment(2, pods(2, 2, ready));
        observed.deployment.as_mut().unwrap().metadata.creation_timestamp = Some(at(10));
        observed
    };
    assert_eq!(own(Observed::default()), [""; 0], "the Deployment is still the deleted service's");
    assert_eq!(own(counting(0)), ["later"]);
    assert_eq!(own(counting(1)), ["later"]);
    assert_eq!(own(counting(2)), ["earlier", "later"], "the Deployment has adopted it");
}
