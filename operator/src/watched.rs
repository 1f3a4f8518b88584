use inferrum_crds::{InferenceService, InferenceServiceSpec, InferenceServiceStatus};
use kube::Resource;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use crate::names::Owner;

/// An InferenceService that always decodes, so that one bad object cannot stop the watch.
///
/// kube's `DeserializeGuard` would lose the status along with a bad spec, and the status is
/// needed to report that spec only once.
#[derive(Resource, Deserialize, Clone, Debug)]
#[resource(inherit = "InferenceService")]
#[serde(from = "Raw")]
pub struct Watched {
    pub metadata: ObjectMeta,
    pub spec: Result<InferenceServiceSpec, String>,
    pub status: InferenceServiceStatus,
}

#[derive(Deserialize)]
struct Raw {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl From<Raw> for Watched {
    fn from(raw: Raw) -> Self {
        Self {
            // The two parts that can be large, and that nothing reads.
            metadata: ObjectMeta { annotations: None, managed_fields: None, ..raw.metadata },
            spec: serde_json::from_value(raw.spec)
                .map_err(|error| format!("the operator cannot read this spec: {error}")),
            status: serde_json::from_value(raw.status).unwrap_or_default(),
        }
    }
}

impl Watched {
    /// `None` while the service is being deleted: its objects must not be made again.
    pub fn owner(&self) -> Option<Owner<'_>> {
        let metadata = &self.metadata;
        metadata.deletion_timestamp.is_none().then_some(Owner {
            namespace: metadata.namespace.as_deref()?,
            name: metadata.name.as_deref()?,
            uid: metadata.uid.as_deref()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_spec_and_a_bad_status_do_not_spoil_each_other() {
        let decode = |spec: Value, status: Value| -> Watched {
            serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap()
        };
        let bad_spec = decode(json!({"model": 5}), json!({"replicas": 2}));
        assert!(bad_spec.spec.unwrap_err().contains("invalid type"));
        assert_eq!(bad_spec.status.replicas, Some(2));

        let bad_status = decode(json!({"model": {"uri": "hf://a/b"}}), json!({"replicas": "x"}));
        assert_eq!(bad_status.spec.unwrap().replicas, 1);
        assert_eq!(bad_status.status, InferenceServiceStatus::default());
    }
}
