//! The ConfigMap that holds the commit which each of a service's hub URIs first served.
//!
//! A pod reads its URI's entry when its container starts, if there is one by then. So recording a
//! commit changes no pod template. Entries stay, so that going back to a URI goes back to its commit.

use std::collections::BTreeMap;

use inferrum_crds::Model;
use serde_json::{Value, json};

use super::object::{Id, Kind, Object};
use crate::names::{Owner, short_hash};

/// Commits by their [`key`].
pub type Pins = BTreeMap<String, String>;

pub fn id(owner: Owner) -> Id {
    Id { kind: Kind::ConfigMap, name: owner.secondary_name("model") }
}

/// None unless the model is from the hub: no other source can be asked for a revision.
pub fn key(model: &Model) -> Option<String> {
    model.uri.starts_with("hf://").then(|| short_hash(&model.uri))
}

pub fn object(owner: Owner, pins: &Pins) -> Object {
    let Id { kind, name } = id(owner);
    Object::of(owner, kind, name).with("data", json!(pins))
}

pub fn variable(owner: Owner, model: &Model) -> Option<Value> {
    let entry = json!({"name": id(owner).name, "key": key(model)?, "optional": true});
    Some(json!({"name": "INFERRUM_REVISION", "valueFrom": {"configMapKeyRef": entry}}))
}
