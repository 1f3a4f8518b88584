//! Records the commit that a model from the hub was first served at.

use inferrum_crds::InferenceServiceSpec;

use super::apply::Error;
use super::pass::Pass;
use crate::render::model_pins::{self, Pins};
use crate::status::{ModelRevisions, Observed, Roles};

/// A ConfigMap that is refused does not keep the pods from serving.
pub async fn pin_model(
    pass: &mut Pass<'_>,
    spec: Option<&InferenceServiceSpec>,
    roles: &Roles,
) -> Result<ModelRevisions, Error> {
    let id = model_pins::id(pass.owner);
    // Under any spec, since the next one may go back to an earlier URI.
    pass.wanted.insert(id.clone());
    let ready = roles.iter().flat_map(Observed::own_ready_pods);
    let pods = ready.map(|pod| (pod.clone(), pass.context.verifier.evidence(pod))).collect();
    let key = spec.and_then(|spec| model_pins::key(&spec.model));
    let mut revisions = ModelRevisions { can_pin: key.is_some(), pods, ..Default::default() };
    let Some(key) = key else { return Ok(revisions) };

    let live = pass.read(&id).await?;
    let data = live.as_ref().filter(|live| pass.owns(live)).map(|live| live.data["data"].clone());
    let mut pins: Pins =
        data.and_then(|data| serde_json::from_value(data).ok()).unwrap_or_default();
    revisions.pinned = pins.get(&key).cloned();
    if let Some(revision) = revisions.revision() {
        pins.insert(key.clone(), revision.to_owned());
    }
    if !pins.is_empty() {
        match pass.apply(model_pins::object(pass.owner, &pins), live).await {
            Ok(_) => revisions.pinned = pins.remove(&key),
            Err(Error::Problem(problem)) => revisions.problem = Some(problem),
            Err(error) => return Err(error),
        }
    }
    Ok(revisions)
}
