//! Whether a rollout may stop an old pod before its replacement is ready.

mod auto;
mod mode;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use inferrum_crds::Strategy;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use self::auto::{Room, Situation, Unready};
use self::mode::recorded_min_ready;
pub use self::mode::{MIN_READY_ANNOTATION, Mode};
use crate::pod::{Pod, State, requests, template_of};

/// Restarts after which a pod is not expected to recover.
const CRASH_LOOP: i32 = 3;
/// The scheduler's and the API server's words for what an old pod may be holding.
const LACK_OF_ROOM: [&str; 7] = [
    "Insufficient ",
    "Too many pods",
    "cannot allocate all claims",
    "anti-affinity rules",
    "free ports",
    "ReadWriteOncePod",
    "exceeded quota",
];

pub struct Rollout<'a> {
    pub strategy: Strategy,
    pub replicas: i32,
    /// The wanted one, as [`Pod::template`] names it.
    pub template: &'a str,
    pub deployment: Option<&'a Deployment>,
    pub pods: &'a [Arc<Pod>],
}

impl Rollout<'_> {
    pub fn mode(&self, surge_wait: SignedDuration, now: Timestamp) -> Mode {
        match self.strategy {
            Strategy::Surge => Mode::Surge,
            Strategy::Replace => Mode::Replace,
            Strategy::Auto => self.situation(surge_wait, now).map_or(Mode::Surge, |it| it.mode()),
        }
    }

    /// The count to give the Deployment now. While only old pods serve, it goes down one at a time:
    /// Kubernetes shares a larger cut between the old and the new, and may round the old to none.
    pub fn next_replicas(&self) -> i32 {
        let step = self.deployment.and_then(|deployment| {
            let (count, status) =
                (deployment.spec.as_ref()?.replicas?, deployment.status.as_ref()?);
            let is_seen = status.observed_generation >= deployment.metadata.generation;
            Some(count - i32::from(is_seen))
        });
        let is_ready = |pod: &Arc<Pod>| pod.is_ready();
        let only_old_pods_serve = self.old().any(is_ready)
            && self.current().next().is_some()
            && !self.current().any(is_ready);
        step.filter(|_| only_old_pods_serve && self.replicas > 0)
            .map_or(self.replicas, |step| step.max(self.replicas))
    }

    fn current(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.template == self.template)
    }

    fn old(&self) -> impl Iterator<Item = &Arc<Pod>> {
        let is_live = |pod: &Pod| !matches!(pod.state, State::Stopping | State::Failed { .. });
        self.pods.iter().filter(move |pod| pod.template != self.template && is_live(pod))
    }

    /// None once no old pod is left.
    fn situation(&self, surge_wait: SignedDuration, now: Timestamp) -> Option<Situation<'_>> {
        self.old().next()?;
        let replicas = self.next_replicas();
        let ready = self.pods.iter().filter(|pod| pod.is_ready()).count();
        let ready = replicas.min(ready.try_into().ok()?);
        let left = self.lacks_room_since().map(|since| surge_wait - now.duration_since(since));
        let room = match left {
            None => Room::Enough,
            Some(left) if left.is_positive() => Room::Awaited { left },
            Some(_) => Room::NoneCame,
        };

        let is_broken = |pod: &&Arc<Pod>| match &pod.state {
            State::Blocked { .. } => true,
            State::Crashed(crash) if crash.restarts >= CRASH_LOOP => true,
            _ => now.duration_since(pod.changed) >= surge_wait,
        };
        // A pod without a node holds no room, and matters only if no other serves.
        let matters =
            |pod: &&Arc<Pod>| ready == 0 || !matches!(pod.state, State::Unschedulable { .. });
        let unready: Vec<_> = self.old().filter(|pod| !pod.is_ready()).filter(matters).collect();
        let unready_old_pods = if unready.is_empty() {
            Unready::None
        } else if unready.iter().all(is_broken) {
            Unready::Broken
        } else {
            Unready::MayRecover
        };

        let template = self.template;
        let min_ready = recorded_min_ready(self.deployment?, template);
        Some(Situation { template, replicas, ready, min_ready, room, unready_old_pods, surge_wait })
    }

    /// Since when a new pod has lacked room that an old one's leaving would make.
    fn lacks_room_since(&self) -> Option<Timestamp> {
        let deployment = self.deployment?;
        let live = &deployment.spec.as_ref()?.template;
        // What is seen of an earlier template says nothing of this one.
        let wanted =
            live.spec.as_ref().filter(|_| template_of(live.metadata.as_ref()) == self.template)?;
        let mut grown = requests(wanted);
        grown.retain(|(resource, amount)| {
            self.old()
                .flat_map(|pod| &pod.requests)
                .all(|(held, freed)| held != resource || freed < amount)
        });
        let is_for_room = |message: &str| {
            LACK_OF_ROOM.iter().any(|words| message.contains(words))
                && !grown.iter().any(|(resource, _)| message.contains(resource))
        };
        let unscheduled = self.current().filter_map(|pod| match &pod.state {
            State::Unschedulable { message } if is_for_room(message) => Some(pod.changed),
            _ => None,
        });
        let over_quota = condition(deployment, "ReplicaFailure", "True")
            .filter(|failure| failure.message.as_deref().is_some_and(is_for_room))
            .and_then(|failure| Some(failure.last_transition_time.as_ref()?.0));
        unscheduled.chain(over_quota).min()
    }
}

pub fn condition<'a>(
    deployment: &'a Deployment,
    type_: &str,
    status: &str,
) -> Option<&'a DeploymentCondition> {
    let mut conditions = deployment.status.as_ref()?.conditions.as_ref()?.iter();
    conditions.find(|condition| condition.type_ == type_ && condition.status == status)
}
