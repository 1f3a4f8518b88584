//! The Services in front of each role's pods.

use inferrum_crds::InferenceServiceSpec;
use serde_json::{Value, json};

use super::object::{Kind, Object};
use super::overlay::without_blanks;
use crate::names::{Owner, PORT, PORT_NAME, Role};

/// The serving pods' is for clients. The pool's is for the serving pods, and is never exposed.
pub fn service(owner: Owner, role: Role, spec: &InferenceServiceSpec) -> Object {
    let own = spec.service.clone().filter(|_| role == Role::Serve).unwrap_or_default();
    let spec = without_blanks(json!({
        "type": own.type_,
        "loadBalancerSourceRanges": own.load_balancer_source_ranges,
        "selector": owner.role_selector(role),
        "ports": ports(),
        "ipFamilyPolicy": "PreferDualStack",
    }));
    let service = (Object::of(owner, Kind::Service, owner.role_name(role)).with("spec", spec))
        .labelled(&owner.role_selector(role));
    let annotations = own.annotations.into_iter().flatten();
    annotations.fold(service, |service, (key, value)| service.annotated(&key, Some(value)))
}

pub fn ports() -> Value {
    json!([{"name": PORT_NAME, "protocol": "TCP", "port": PORT, "targetPort": PORT_NAME}])
}
