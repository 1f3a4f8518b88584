//! The three kstatus conditions: is the current spec serving, and if not, will waiting help?

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::diagnosis::diagnose;
use super::finding::{Finding, Phase, finding};
use super::observed::{Observed, Roles};
use crate::names::MANAGER;
use crate::pod::State;
use crate::reason::Reason;
use crate::rollout::{Mode, condition};

/// Enough for the Deployment to hear of a change.
const MIN_DEADLINE_SECONDS: i32 = 15;

/// The worse of the two roles' findings. Of two alike, the serving pods' counts.
pub fn serving(roles: &Roles, now: Timestamp) -> Finding<Phase> {
    let serve = of_role(&roles.serve, now);
    let Some(pool) = &roles.prefill else { return serve };
    let mut pool = of_role(pool, now);
    pool.message.insert_str(0, "prefill pool: ");
    if (serve.state, pool.state) == (Phase::Ready, Phase::Ready) {
        return Finding { message: format!("{}; {}", serve.message, pool.message), ..serve };
    }
    // A long download on one side must not hide a failure on the other.
    let ordinary = [Reason::Loading, Reason::Progressing];
    std::cmp::min_by_key(serve, pool, |it| {
        (it.state, ordinary.iter().position(|reason| *reason == it.reason))
    })
}

fn of_role(observed: &Observed, now: Timestamp) -> Finding<Phase> {
    if let Some(problem) = &observed.problem {
        let phase = if problem.stalls() { Phase::Stalled } else { Phase::Reconciling };
        return finding(phase, problem.reason(), problem);
    }
    // Counts from before the Deployment's last change describe the previous spec.
    let current = observed.deployment.as_ref().and_then(|deployment| {
        let pods = deployment.status.as_ref()?;
        let wanted = deployment.spec.as_ref()?.replicas?;
        let counts =
            [pods.replicas, pods.updated_replicas, pods.available_replicas].map(|n| n.unwrap_or(0));
        (pods.observed_generation >= deployment.metadata.generation)
            .then_some((deployment, wanted, counts))
    });
    let Some((deployment, wanted, [total, updated, available])) = current else {
        return finding(
            Phase::Reconciling,
            Reason::Progressing,
            "waiting for the Deployment to be seen",
        );
    };
    let ready = format!("{available} of {wanted} pods are ready");
    if [total, updated, available] == [wanted; 3] {
        return match wanted {
            0 => finding(Phase::Ready, Reason::ScaledToZero, "no pods are wanted"),
            _ => finding(Phase::Ready, Reason::Serving, ready),
        };
    }
    let progress = match total - updated {
        ..=0 => ready,
        earlier => format!("{earlier} of {total} pods run an earlier spec"),
    };
    unfinished(observed, deployment, progress, now)
}

fn unfinished(
    observed: &Observed,
    deployment: &Deployment,
    progress: String,
    now: Timestamp,
) -> Finding<Phase> {
    let pods = || observed.current_pods();
    let warning = observed.pod_warning.as_deref();
    let trouble = pods().filter_map(|pod| diagnose(pod, warning, now)).min_by_key(|it| it.state);
    let trouble = trouble.or_else(|| {
        // Mostly a quota, which other pods' leaving may mend.
        let refusal = condition(deployment, "ReplicaFailure", "True")?.message.clone();
        Some(finding(Phase::Reconciling, Reason::PodsRefused, refusal.unwrap_or_default()))
    });
    let lacks_room =
        |it: &Finding<Phase>| matches!(it.reason, Reason::Unschedulable | Reason::PodsRefused);
    let loading = pods().find(|pod| pod.is_loading(now));

    let mut found = match (trouble, &observed.mode) {
        (Some(trouble), Mode::NoRoom) if lacks_room(&trouble) => {
            let advice = "there is no room for a new pod beside the last ready one: free some, or \
                          set spec.rollout.strategy to Replace and accept an outage";
            finding(Phase::Stalled, Reason::NoRoomToSurge, format!("{advice}. {}", trouble.message))
        }
        (Some(trouble), Mode::AwaitingRoom { .. }) if lacks_room(&trouble) => {
            let message =
                format!("waiting for a node autoscaler to make room. {}", trouble.message);
            Finding { message, ..trouble }
        }
        (trouble, Mode::MakingRoom { .. }) if trouble.as_ref().is_none_or(lacks_room) => {
            let message = "no room came for a new pod, so pods are replaced one at a time";
            let cause = trouble.map(|it| format!(". {}", it.message)).unwrap_or_default();
            finding(Phase::Reconciling, Reason::Replacing, format!("{message}; {progress}{cause}"))
        }
        (Some(mut trouble), _) => {
            if observed.upgrade_pending {
                trouble.message += ". The pods predate the operator's present image or defaults: \
                                    any change to spec.podTemplate takes those up";
            }
            trouble
        }
        (None, _) if loading.is_some() => finding(
            Phase::Reconciling,
            Reason::Loading,
            format!("a pod is fetching or loading the model; {progress}"),
        ),
        (None, _) => finding(Phase::Reconciling, Reason::Progressing, progress),
    };
    // Each replacement of an evicted pod looks healthy, until it is evicted in turn.
    if let Some(State::Failed { message }) =
        pods().map(|pod| &pod.state).find(|it| matches!(it, State::Failed { .. }))
    {
        found.message += &format!(". An earlier pod failed: {message}");
    }
    // The runtime gives up on a download that stands still, so a pod that is loading is advancing.
    if found.state == Phase::Reconciling
        && loading.is_none()
        && is_overdue(observed, deployment, now)
    {
        let message =
            format!("no progress within spec.rollout.progressDeadlineSeconds: {}", found.message);
        return finding(Phase::Stalled, Reason::ProgressDeadlineExceeded, message);
    }
    found
}

/// The Deployment's own verdict lingers for a moment after a pod turns ready or the spec changes,
/// and a moment of `Stalled` fails a `helm --wait`.
fn is_overdue(observed: &Observed, deployment: &Deployment, now: Timestamp) -> bool {
    let seconds =
        deployment.spec.as_ref().and_then(|spec| spec.progress_deadline_seconds).unwrap_or(0);
    let deadline = SignedDuration::from_secs(seconds.max(MIN_DEADLINE_SECONDS).into());
    let writes = deployment.metadata.managed_fields.iter().flatten();
    let applied = writes
        .filter(|it| it.manager.as_deref() == Some(MANAGER))
        .filter_map(|it| Some(it.time.as_ref()?.0));
    let pods = observed.current_pods();
    condition(deployment, "Progressing", "False").is_some()
        && observed.pods.iter().all(|pod| pod.state != State::Stopping)
        && pods
            .map(|pod| pod.changed)
            .chain(applied)
            .all(|change| now.duration_since(change) >= deadline)
}
