//! The prefill pool as a spec of its own, so that it is rendered and rolled out like the serving pods.

use inferrum_crds::InferenceServiceSpec;

use super::hardware::uses_cuda;
use crate::problem::Problem;

const DEFAULT_REPLICAS: i32 = 1;

/// None if the service has no pool.
pub fn pool_spec(service: &InferenceServiceSpec) -> Option<InferenceServiceSpec> {
    let own = service.prefill.clone()?;
    let inherited = service.clone();
    Some(InferenceServiceSpec {
        // Only serving pods give the pool work.
        replicas: if service.replicas == 0 { 0 } else { own.replicas.unwrap_or(DEFAULT_REPLICAS) },
        resources: own.resources.or(inherited.resources),
        engine: own.engine.or(inherited.engine),
        pod_template: own.pod_template.or(inherited.pod_template),
        ..inherited
    })
}

pub fn check_pool(
    service: &InferenceServiceSpec,
    pool: &InferenceServiceSpec,
) -> Result<(), Problem> {
    let [serving, prefill] =
        [service, pool].map(|spec| if uses_cuda(spec) { "CUDA" } else { "the CPU" });
    if serving != prefill {
        return Err(Problem::InvalidSpec(format!(
            "the prefill pool would run on {prefill} and the serving pods on {serving}, whose KV \
             blocks differ: correct spec.prefill.resources or spec.prefill.engine.device"
        )));
    }
    Ok(())
}
