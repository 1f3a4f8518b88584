use kube::KubeSchema;
use serde::{Deserialize, Serialize};

/// The model to serve.
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new(
    "!has(self.cacheClaim) || self.uri.startsWith('hf://') || self.uri.startsWith('s3://')"
)
.field_path(".cacheClaim")
.message("keeps downloads, so it needs an hf:// or s3:// uri"))]
pub struct Model {
    /// Where the model is: `hf://org/name[@revision]`, `pvc://claim/path`, `s3://bucket/prefix`,
    /// or `oci://image` for an image with the model in `/models`.
    #[schemars(length(max = 1024))]
    #[x_kube(
        validation = Rule::new(concat!(
            "self.matches('^hf://[[:word:]][[:word:].-]*/[[:word:]][[:word:].-]*(@[[:word:]][[:word:]./-]*)?$')",
            " || self.matches('^pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/[^[:cntrl:]]*)?$')",
            " || self.matches('^s3://[[:alnum:]][[:word:].-]*(/[^[:cntrl:]]*)?$')",
            " || self.matches('^oci://[[:alnum:]][[:word:].:/@-]*$')"
        ))
        .message("must be hf://org/name[@revision], pvc://claim/path, s3://bucket/prefix or oci://image"),
        validation = Rule::new("!self.matches('^(https://huggingface.co/)?[[:word:].-]+/[[:word:].-]+(/.*)?$')")
            .message("a model on the Hugging Face Hub is written hf://org/name: put hf:// directly before its owner"),
        validation = Rule::new("!self.matches('^hf://.*/$')")
            .message("must not end with a slash: write hf://org/name"),
        validation = Rule::new("!self.matches('/[.][.](/|$)')")
            .message("must not have '..' in its path")
    )]
    pub uri: String,

    /// The name that clients ask for. Defaults to the InferenceService's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[^[:cntrl:]]+$')")
        .message("must not be empty or hold control characters"))]
    pub name: Option<String>,

    /// A Secret whose keys become the runtime's environment, such as HF_TOKEN or AWS_ACCESS_KEY_ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,

    /// A PersistentVolumeClaim that keeps downloads for all pods. Without it, each pod downloads
    /// into an emptyDir.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of a PersistentVolumeClaim"))]
    pub cache_claim: Option<String>,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct SecretRef {
    /// The name of a Secret in the same namespace.
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of a Secret"))]
    pub name: String,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct SecretKeyRef {
    /// The name of a Secret in the same namespace.
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of a Secret"))]
    pub name: String,

    /// The key in that Secret.
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^[[:word:].-]+$')")
        .message("must be a key of a Secret"))]
    pub key: String,
}
