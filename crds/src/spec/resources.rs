use std::collections::BTreeMap;

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use crate::{Quantity, quantity};

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Resources {
    /// The most that a pod may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 32))]
    #[x_kube(validation = quantity::common_amounts_rule())]
    pub limits: Option<BTreeMap<String, Quantity>>,

    /// What the scheduler reserves for a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 32))]
    #[x_kube(validation = quantity::common_amounts_rule())]
    pub requests: Option<BTreeMap<String, Quantity>>,

    /// Devices that each pod gets through dynamic resource allocation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 8),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"])
    )]
    pub claims: Option<Vec<ResourceClaim>>,
}

/// An entry of a pod's `resourceClaims` and of its container's `resources.claims`, in one.
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(
    validation = Rule::new("has(self.resourceClaimName) != has(self.resourceClaimTemplateName)")
        .message("must have either resourceClaimName or resourceClaimTemplateName")
)]
pub struct ResourceClaim {
    /// The claim's name within the pod.
    #[schemars(length(max = 63))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9-]*[a-z0-9])?$')")
        .message("must be a DNS label, such as gpu"))]
    pub name: String,

    /// A ResourceClaimTemplate in the same namespace, from which each pod gets its own claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of a ResourceClaimTemplate"))]
    pub resource_claim_template_name: Option<String>,

    /// A ResourceClaim in the same namespace, which all pods share.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of a ResourceClaim"))]
    pub resource_claim_name: Option<String>,

    /// The one request of the claim whose devices the runtime gets. Defaults to all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9-]*[a-z0-9])?$')")
        .message("must be the name of a request in the claim"))]
    pub request: Option<String>,
}
