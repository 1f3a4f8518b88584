//! How a Deployment is told to replace its pods.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::jiff::SignedDuration;
use serde_json::{Value, json};

/// On the Deployment, so that a decision to replace pods lasts for the rest of that rollout.
pub const MIN_READY_ANNOTATION: &str = "serving.inferrum.dev/replacing";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Mode {
    /// A pod goes only once its replacement is ready, so a broken spec leaves the old serving.
    #[default]
    Surge,
    /// As the spec asks, or because an old pod that serves nothing holds the room.
    Replace,
    /// Still surging, but a new pod has no room. A node autoscaler may yet make some.
    AwaitingRoom { left: SignedDuration },
    /// No room came, so the ready pods may fall to `min_ready`: one fewer than there have been.
    MakingRoom { template: String, min_ready: i32, unavailable: i32 },
    /// No room came, and only the last ready pod could make it.
    NoRoom,
}

impl Mode {
    pub fn rolling_update(&self) -> Value {
        match self {
            Self::Replace => json!({"maxSurge": 0, "maxUnavailable": 1}),
            Self::MakingRoom { unavailable, .. } => {
                json!({"maxSurge": 1, "maxUnavailable": unavailable})
            }
            _ => json!({"maxSurge": "25%", "maxUnavailable": 0}),
        }
    }

    pub fn annotation(&self) -> Option<String> {
        let Self::MakingRoom { template, min_ready, .. } = self else { return None };
        Some(format!("{template}/{min_ready}"))
    }
}

/// Reads [`Mode::annotation`] back, if it is about the rollout of `template`.
pub fn recorded_min_ready(deployment: &Deployment, template: &str) -> Option<i32> {
    let annotation = deployment.metadata.annotations.as_ref()?.get(MIN_READY_ANNOTATION)?;
    let (about, min_ready) = annotation.rsplit_once('/')?;
    min_ready.parse().ok().filter(|_| about == template)
}
