//! The failures that take the node's volume, a hub or a known API server to provoke.

use serde_json::json;

use crate::portable::failures::assert_reported;
use crate::sources::start_hub;
use crate::support::{NODE_IP, Namespace, SERVING, run, state_dir, tiny};

#[test]
fn the_runtimes_last_words_are_passed_on() {
    let ns = Namespace::new("last-words");
    let _hub =
        start_hub("last-words", "SmolLM2-135M-Instruct", &["--host", NODE_IP, "--port", "8092"]);
    let endpoint = format!("--from-literal HF_ENDPOINT=http://{NODE_IP}:8092");
    ns.kubectl(&format!("create secret generic anonymous {endpoint}"));
    ns.kubectl(&format!("create secret generic hub {endpoint} --from-literal HF_TOKEN=sesame"));
    let from_hub = |name: &str, secret: &str| json!({"model": {"uri": format!("hf://{name}"), "secretRef": {"name": secret}}});
    let mut cramped = from_hub(crate::sources::HUB_MODEL, "hub");
    cramped["podTemplate"] = json!({"spec": {"volumes": [{"name": "model", "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}}]}});
    let unsupported = state_dir().join("volumes/unsupported");
    std::fs::create_dir(&unsupported).unwrap();
    let config = json!({"architectures": ["MambaForCausalLM"], "model_type": "mamba"});
    std::fs::write(unsupported.join("config.json"), config.to_string()).unwrap();

    assert_reported(
        &ns,
        &[
            (
                "gated",
                from_hub(crate::sources::HUB_MODEL, "anonymous"),
                "Stalled=True/ModelAccessDenied",
                "HF_TOKEN is not set",
            ),
            (
                "unknown",
                from_hub("org/unknown", "hub"),
                "Stalled=True/ModelNotFound",
                "org/unknown",
            ),
            ("cramped", cramped, "Stalled=True/DiskFull", "/mnt/model"),
            (
                "mamba",
                json!({"model": {"uri": "pvc://models/unsupported"}}),
                "Stalled=True/UnsupportedModel",
                "amba",
            ),
            (
                "greedy",
                tiny(json!({"engine": {"kvCacheMemory": "100Ti"}})),
                "Stalled=True/OutOfMemory",
                "memory limit",
            ),
        ],
    );
}

#[test]
fn a_missing_claim_and_a_cluster_without_image_volumes_are_named() {
    let ns = Namespace::new("volumes");
    let claim = json!({"model": {"uri": "pvc://later/tiny"}});
    let mut image = ns.example("oci.yaml");
    image["replicas"] = json!(0);
    assert_reported(
        &ns,
        &[
            ("claim", claim, "Reconciling=True/ClaimMissing", "\"later\""),
            ("image", image, "Stalled=True/ImageVolumesUnavailable", "ImageVolume"),
        ],
    );
    run(&["e2e/cluster/claim.sh", ns.name, "later"]);
    ns.await_condition("claim", SERVING);
}
