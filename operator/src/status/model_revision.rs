//! Which revision of the model a service serves, and whether all its pods do.

use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::finding::{Finding, Phase, finding};
use crate::pod::Pod;
use crate::problem::Problem;
use crate::reason::Reason;
use crate::verify::{Endpoint, Evidence};

/// How long `Ready` waits for the operator to read the commit from a first pod.
const READ_WAIT: SignedDuration = SignedDuration::from_secs(5);

#[derive(Default)]
pub struct ModelRevisions {
    /// Whether the model is from the hub, where later pods can ask for the same commit.
    pub can_pin: bool,
    /// The commit that is on record for the spec's URI.
    pub pinned: Option<String>,
    /// Why the record cannot be written.
    pub problem: Option<Problem>,
    /// The ready pods of the current spec, of both roles.
    pub pods: Vec<(Arc<Pod>, Evidence)>,
}

impl ModelRevisions {
    /// The one on record, or else that of the pod that has been ready the longest.
    pub fn revision(&self) -> Option<&str> {
        let oldest = || self.served().min_by_key(|(pod, _)| pod.changed).map(|(_, it)| it);
        self.pinned.as_deref().or_else(oldest)
    }

    /// Whether the operator has yet to scrape a pod, as after its own start.
    pub fn is_incomplete(&self) -> bool {
        self.unread().next().is_some()
    }

    /// Whether the commit is about to be recorded. Whoever waits for `Ready` may then rely on it.
    pub fn is_awaited(&self, now: Timestamp) -> bool {
        let is_new = |pod: &Pod| now.duration_since(pod.changed) < READ_WAIT;
        self.can_pin && self.pinned.is_none() && self.unread().any(is_new)
    }

    /// A sentence for the message of `Ready`.
    pub(super) fn warning(&self) -> Option<String> {
        let problem = self.problem.as_ref().filter(|_| self.pinned.is_none())?;
        Some(format!("The model's commit is not recorded, so later pods may differ: {problem}"))
    }

    /// What keeps a service whose pods are all ready from being `Ready`.
    pub(super) fn objection(&self, now: Timestamp) -> Option<Finding<Phase>> {
        if self.is_awaited(now) {
            let message = "recording the commit that the model is served at";
            return Some(finding(Phase::Reconciling, Reason::Progressing, message));
        }
        let wanted = self.revision()?;
        let (pod, other) = self.served().find(|(_, revision)| *revision != wanted)?;
        let advice = match self.can_pin {
            true => "name the commit that you want in spec.model.uri, as hf://org/name@COMMIT",
            false => "the model's files have changed, so restart the Deployment",
        };
        let message =
            format!("pod {} serves the revision {other}, not {wanted}: {advice}", pod.name());
        Some(finding(Phase::Stalled, Reason::MixedModelRevisions, message))
    }

    fn served(&self) -> impl Iterator<Item = (&Pod, &str)> {
        let pods = self.pods.iter();
        pods.filter_map(|(pod, it)| Some((&**pod, it.model_revision.as_deref()?)))
    }

    fn unread(&self) -> impl Iterator<Item = &Pod> {
        let unread = self.pods.iter().filter(|(_, it)| it.endpoint == Endpoint::Pending);
        unread.map(|(pod, _)| &**pod)
    }
}
