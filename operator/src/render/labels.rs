//! The labels that an InferenceService passes on to its objects.

use crate::names::{COMPONENT_LABEL, Labels};

/// With these, a deployment tool would take an object for its own and prune it, or one of our
/// selectors would match the wrong object. A domain stands for its subdomains too.
const NOT_INHERITED_DOMAINS: [&str; 7] = [
    "applyset.kubernetes.io",
    "argoproj.io",
    "fluxcd.io",
    "helm.sh",
    "k14s.io",
    "serving.inferrum.dev",
    "configsync.gke.io",
];
const NOT_INHERITED: [&str; 2] = ["app.kubernetes.io/instance", COMPONENT_LABEL];

pub fn inherited_labels(of_service: &Labels) -> Labels {
    let mut labels = of_service.clone();
    labels.retain(|key, _| {
        let domain = key.split_once('/').map_or("", |(domain, _)| domain);
        let is_of_a_tool = NOT_INHERITED_DOMAINS.iter().any(|listed| domain.ends_with(listed));
        !is_of_a_tool && !NOT_INHERITED.contains(&key.as_str())
    });
    labels
}
