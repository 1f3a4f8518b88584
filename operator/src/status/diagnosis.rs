//! What is wrong with one pod, in words that a person can act on.

use k8s_openapi::jiff::Timestamp;

use super::finding::{Finding, Phase, finding};
use crate::names::RUNTIME_CONTAINER;
use crate::pod::{Crash, Pod, State};
use crate::reason::Reason;

/// The exit status of a process that SIGKILL has ended.
const KILLED: i32 = 128 + 9;

/// How the runtime's termination message may begin, and whether waiting can mend it.
const RUNTIME_REASONS: [(Reason, Phase); 9] = [
    (Reason::ModelNotFound, Phase::Stalled),
    (Reason::ModelAccessDenied, Phase::Stalled),
    (Reason::UnsupportedModel, Phase::Stalled),
    (Reason::OutOfMemory, Phase::Stalled),
    (Reason::InvalidArguments, Phase::Stalled),
    (Reason::DiskFull, Phase::Stalled),
    (Reason::DownloadFailed, Phase::Reconciling),
    // A new node's driver may still be installing.
    (Reason::DeviceUnavailable, Phase::Reconciling),
    (Reason::EngineFailed, Phase::Reconciling),
];

/// `warning` is the kubelet's, about a pod that is slow to be created.
pub fn diagnose(pod: &Pod, warning: Option<&str>, now: Timestamp) -> Option<Finding<Phase>> {
    let found = match &pod.state {
        State::Unschedulable { message } => {
            // The rest is about pods that might be preempted, and changes with them.
            let message = message.split(" preemption:").next().unwrap_or_default();
            waiting_for(message, Reason::Unschedulable)
        }
        State::Creating => waiting_for(warning?, Reason::PodSetupFailed),
        State::Blocked { container, image, reason, message } => match reason.as_str() {
            // The kubelet alternates between these two, and the second quotes the first.
            "ErrImagePull" | "ImagePullBackOff" => {
                let cause =
                    message.split_once("ErrImagePull: ").map_or(&**message, |(_, cause)| cause);
                finding(
                    Phase::Reconciling,
                    Reason::ImagePullFailed,
                    format!("cannot pull {image}: {cause}"),
                )
            }
            "InvalidImageName" => finding(Phase::Stalled, Reason::InvalidImageName, message),
            _ => waiting_for(&format!("container {container}: {message}"), Reason::PodSetupFailed),
        },
        State::Crashed(crash) if !pod.is_loading(now) => crashed(crash),
        _ => return None,
    };
    Some(Finding { message: format!("pod {}: {}", pod.name(), found.message), ..found })
}

/// A Secret or a claim that is missing may be the next thing that a GitOps tool applies.
fn waiting_for(message: &str, otherwise: Reason) -> Finding<Phase> {
    let lacks =
        |kind: &str| message.contains(&format!("{kind} \"")) && message.contains("not found");
    let reason = if lacks("secret") || message.contains(" in Secret ") {
        Reason::SecretMissing
    } else if lacks("persistentvolumeclaim")
        || message.contains("unbound immediate PersistentVolumeClaims")
    {
        Reason::ClaimMissing
    } else {
        otherwise
    };
    finding(Phase::Reconciling, reason, message)
}

fn crashed(crash: &Crash) -> Finding<Phase> {
    let Crash { container, exit_code, message, .. } = crash;
    if crash.out_of_memory {
        // Once may be a burst of load, which the restart mends.
        let phase = if crash.restarts < 2 { Phase::Reconciling } else { Phase::Stalled };
        let message = format!(
            "container {container} was killed at its memory limit: raise it in spec.resources"
        );
        return finding(phase, Reason::OutOfMemory, message);
    }
    if container == RUNTIME_CONTAINER
        && let Some(found) = termination_message(message)
    {
        return found;
    }
    // Any other message is the end of a log. That need not be the cause, and may hold a secret.
    let ending = match *exit_code {
        _ if crash.never_started => format!("could not be started: {message}"),
        KILLED => "was killed with SIGKILL: by its liveness probe, by a node that ran out of \
                   memory, or by hand"
            .to_owned(),
        _ => format!("exited with status {exit_code}: see kubectl logs --previous"),
    };
    let hint = match container.as_str() {
        RUNTIME_CONTAINER => String::new(),
        _ => format!(". It runs beside the model, whose container is named {RUNTIME_CONTAINER}"),
    };
    finding(Phase::Reconciling, Reason::Crashing, format!("container {container} {ending}{hint}"))
}

/// Reads the runtime's `Reason: cause`.
fn termination_message(message: &str) -> Option<Finding<Phase>> {
    let (start, cause) = message.split_once(": ")?;
    let (reason, phase) = RUNTIME_REASONS.iter().find(|(reason, _)| reason.to_string() == start)?;
    Some(finding(*phase, *reason, without_quoted_value(cause)))
}

/// An older image quotes the invalid value of a flag even if it came from a Secret, and may repeat
/// it in its explanation: `invalid value 'VALUE' for '--flag <FLAG>': explanation`.
fn without_quoted_value(cause: &str) -> String {
    let Some(quoted) = cause.strip_prefix("invalid value '") else { return cause.to_owned() };
    let Some((_, rest)) = quoted.rsplit_once("' for '--") else {
        return "a flag or its variable has an invalid value".to_owned();
    };
    let flag = rest.split([' ', '\'']).next().unwrap_or_default();
    let expected = rest.find(": expected ").map_or("", |start| &rest[start..]);
    format!("--{flag} or its variable has an invalid value{expected}")
}
