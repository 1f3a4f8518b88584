//! Records the commit that a model from the hub was first served at.

use inferrum_crds::InferenceServiceSpec;

use super::apply::Error;
use super::pass::Pass;
use crate::render::model_pins::{self, Pins};
use crate::status::{ModelRevisions, Observed, Roles};

/// A ConfigMap that cannot be applied becomes a problem of the serving pods.
pub async fn pin_model(
    pass: &mut Pass<'_>,
    spec: Option<&InferenceServiceSpec>,
    roles: &mut Roles,
) -> Result<ModelRevisions, Error> {
    // Under any spec, since the next one may go back to an earlier URI.
    pass.wanted.insert(model_pins::id(pass.owner));
    let ready = roles.iter().flat_map(Observed::current_pods).filter(|pod| pod.is_ready());
    let pods = ready.map(|pod| (pod.clone(), pass.context.verifier.evidence(pod))).collect();
    let key = spec.and_then(|spec| model_pins::key(&spec.model));
    let mut revisions = ModelRevisions { can_pin: key.is_some(), pinned: None, pods };
    if let Some(key) = key {
        match record(pass, &key, revisions.revision()).await {
            Ok(pinned) => revisions.pinned = pinned,
            Err(Error::Problem(problem)) => _ = roles.serve.problem.get_or_insert(problem),
            Err(error) => return Err(error),
        }
    }
    Ok(revisions)
}

/// Returns the commit that is on record for `key`. That is `served` only if there was none.
async fn record(pass: &Pass<'_>, key: &str, served: Option<&str>) -> Result<Option<String>, Error> {
    let live = pass.read(&model_pins::id(pass.owner)).await?;
    let data = live.as_ref().filter(|live| pass.owns(live)).map(|live| live.data["data"].clone());
    let mut pins: Pins =
        data.and_then(|data| serde_json::from_value(data).ok()).unwrap_or_default();
    if let Some(served) = served {
        pins.entry(key.to_owned()).or_insert_with(|| served.to_owned());
    }
    if !pins.is_empty() {
        pass.apply(model_pins::object(pass.owner, &pins), live).await?;
    }
    Ok(pins.remove(key))
}
