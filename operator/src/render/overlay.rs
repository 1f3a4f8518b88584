//! Merges a user's podTemplate over ours.
//!
//! Any JSON merges. The API server finds misspelt and mistyped fields, by its own version's schema.

use inferrum_crds::Quantity;
use serde_json::Value;

use super::hardware::NVIDIA_RESOURCE_PREFIX;
use crate::names::{PORT, PORT_NAME, RUNTIME_CONTAINER};
use crate::problem::Problem;

/// A probe or a hook has exactly one of these.
const HANDLERS: [&str; 5] = ["exec", "grpc", "httpGet", "sleep", "tcpSocket"];

/// `source` names the overlay in a message.
pub fn apply(template: &mut Value, source: &str, overlay: &Value) -> Result<(), Problem> {
    let overlay = without_blanks(overlay.clone());
    if let Some(reason) = violation(&overlay) {
        return Err(Problem::InvalidSpec(format!("{source}: {reason}")));
    }
    if !overlay.is_null() {
        merge(template, &overlay);
    }
    Ok(())
}

/// What an overlay may not do: take the port away, or set what the spec's own fields decide.
fn violation(overlay: &Value) -> Option<String> {
    let mut containers = ["containers", "initContainers"]
        .into_iter()
        .flat_map(|list| overlay["spec"][list].as_array().into_iter().flatten());
    let of_container = containers.find_map(|container| {
        let name = container["name"].as_str().unwrap_or_default();
        let sets = |field: &str| container.get(field).is_some();
        let mut ports = container["ports"].as_array().into_iter().flatten();
        let reason = if ports.any(|port| port["name"] == PORT_NAME || port["containerPort"] == PORT) {
            format!("may not declare port {PORT} or a port named {PORT_NAME}: the model and its metrics are served there")
        } else if name != RUNTIME_CONTAINER {
            return None;
        } else if sets("command") || sets("args") {
            "may not set command or args: give flags in spec.engine.args".to_owned()
        } else if sets("ports") && !container["ports"].is_array() {
            "must give ports as a list".to_owned()
        } else if HANDLERS.iter().any(|handler| container["readinessProbe"].get(handler).is_some()) {
            "may change only the timing of readinessProbe: Ready must mean that the model serves".to_owned()
        } else if asks_for_devices(&container["resources"]) {
            "may not ask for GPUs or claims: use spec.resources".to_owned()
        } else {
            return None;
        };
        Some(format!("container {name} {reason}"))
    });
    of_container.or_else(|| wrong_shape(overlay)).or_else(|| bad_quantity("spec", &overlay["spec"]))
}

/// A value of another kind would replace all of ours, and not be merged with it.
fn wrong_shape(overlay: &Value) -> Option<String> {
    let is_not = |path: &str, kind: fn(&Value) -> bool| {
        overlay.pointer(path).is_some_and(|value| !kind(value))
    };
    let maps = ["/metadata", "/metadata/labels", "/metadata/annotations", "/spec"];
    let map = maps.into_iter().find(|path| is_not(path, Value::is_object));
    let map = map.map(|path| format!("{} must be a map", path[1..].replace('/', ".")));
    map.or_else(|| {
        is_not("/spec/containers", Value::is_array)
            .then(|| "spec.containers must be a list".to_owned())
    })
}

/// The one mistake that the API server refuses without naming the field.
fn bad_quantity(path: &str, value: &Value) -> Option<String> {
    const FIELDS: [&str; 5] = [".limits.", ".requests.", ".overhead.", ".sizeLimit", ".divisor"];
    match value {
        Value::Object(fields) => {
            fields.iter().find_map(|(name, value)| bad_quantity(&format!("{path}.{name}"), value))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(at, item)| bad_quantity(&format!("{path}[{at}]"), item)),
        // These two are maps of any text.
        _ if path.contains(".nodeSelector.") || path.contains(".volumeAttributes.") => None,
        Value::String(text) if FIELDS.iter().any(|field| path.contains(field)) => {
            let is_bad = Quantity::Text(text.clone()).value().is_none();
            is_bad.then(|| format!("{path} must be a quantity such as 500m or 4Gi, not {text:?}"))
        }
        _ => None,
    }
}

fn asks_for_devices(resources: &Value) -> bool {
    let amounts = ["limits", "requests"].map(|field| resources[field].as_object());
    let mut names = amounts.into_iter().flatten().flat_map(|amounts| amounts.keys());
    resources.get("claims").is_some() || names.any(|name| name.starts_with(NVIDIA_RESOURCE_PREFIX))
}

/// How the items of two lists meet.
enum Items {
    /// Those with one value of this field are merged.
    Merged(&'static str),
    /// The same, but the overlay's item replaces ours. Merged, it could have two sources.
    Replaced(&'static str),
    Added,
}

fn items(field: &str) -> Option<Items> {
    Some(match field {
        "containers" | "initContainers" => Items::Merged("name"),
        "env" | "volumes" | "imagePullSecrets" | "resourceClaims" => Items::Replaced("name"),
        "volumeMounts" => Items::Replaced("mountPath"),
        "envFrom" | "ports" | "tolerations" => Items::Added,
        _ => return None,
    })
}

/// Maps merge, the lists of [`items`] are joined, and anything else is replaced.
pub fn merge(base: &mut Value, overlay: &Value) {
    let (Value::Object(base), Value::Object(overlay)) = (&mut *base, overlay) else {
        return base.clone_from(overlay);
    };
    if HANDLERS.iter().any(|handler| overlay.contains_key(*handler)) {
        base.retain(|field, _| !HANDLERS.contains(&&**field));
    }
    for (field, value) in overlay {
        match (base.entry(field).or_insert(Value::Null), value, items(field)) {
            (Value::Array(list), Value::Array(more), Some(rule)) => {
                more.iter().for_each(|item| join(list, item, &rule));
            }
            (ours, ..) => merge(ours, value),
        }
    }
}

fn join(list: &mut Vec<Value>, item: &Value, rule: &Items) {
    let same = list.iter_mut().find(|ours| match rule {
        Items::Merged(key) | Items::Replaced(key) => ours[key] == item[key],
        Items::Added => *ours == item,
    });
    match (same, rule) {
        (Some(ours), Items::Merged(_)) => merge(ours, item),
        (Some(ours), _) => ours.clone_from(item),
        (None, _) => list.push(item.clone()),
    }
}

/// Drops nulls and empty lists, which say nothing. An `env:` that a Helm template left empty is a
/// null, and must not take the API key away.
pub fn without_blanks(value: Value) -> Value {
    match value {
        Value::Object(fields) => (fields.into_iter())
            .filter(|(_, value)| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty))
            .map(|(name, value)| (name, without_blanks(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        scalar => scalar,
    }
}
