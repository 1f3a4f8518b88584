//! What one pass found of a service's pods.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;

use crate::pod::Pod;
use crate::problem::Problem;
use crate::rollout::Mode;

/// What one pass found of each role.
pub struct Roles {
    pub serve: Observed,
    /// None if the spec has no pool, or cannot be read.
    pub prefill: Option<Observed>,
}

impl Roles {
    pub fn iter(&self) -> impl Iterator<Item = &Observed> {
        [&self.serve].into_iter().chain(&self.prefill)
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.iter().filter_map(|observed| observed.problem.as_ref())
    }
}

/// What one pass over the objects of one role found.
#[derive(Clone, Default)]
pub struct Observed {
    /// Never someone else's. It holds the current spec unless there is a `problem`.
    pub deployment: Option<Deployment>,
    /// The hash of the current spec's pod template.
    pub template: String,
    /// In the order of their names.
    pub pods: Vec<Arc<Pod>>,
    /// The kubelet's latest warning about a pod that is slow to be created.
    pub pod_warning: Option<String>,
    pub mode: Mode,
    pub upgrade_pending: bool,
    /// What keeps the spec from being applied.
    pub problem: Option<Problem>,
}

impl Observed {
    /// Those of the current spec.
    pub fn current_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.template == self.template)
    }

    /// The ready pods of the current spec, without those of a deleted service of the same name,
    /// which stay ready for a moment.
    pub fn own_ready_pods(&self) -> Vec<&Arc<Pod>> {
        let Some(deployment) = &self.deployment else { return Vec::new() };
        let mut pods: Vec<_> = self.current_pods().filter(|pod| pod.is_ready()).collect();
        // A pod is older than its Deployment only if it was adopted, as after a restore from a
        // backup. Then the Deployment counts it.
        let counted = deployment.status.as_ref().and_then(|it| it.ready_replicas).unwrap_or(0);
        if pods.len() > usize::try_from(counted).unwrap_or(0) {
            let created = &deployment.metadata.creation_timestamp;
            pods.retain(|pod| pod.metadata.creation_timestamp >= *created);
        }
        pods
    }
}
