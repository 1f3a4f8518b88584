//! A client for S3, as the `AWS_*` variables describe it.

use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};

use super::connector::Connector;
use crate::ErrorKind::InvalidSettings;
use crate::environment::{self, variable};
use crate::error::Result;
use crate::remote::is_word;

/// The one that object_store assumes.
const DEFAULT_REGION: &str = "us-east-1";

pub struct Settings {
    builder: AmazonS3Builder,
    pub connector: Connector,
    /// Empty for AWS itself, where a bucket's name is unique.
    pub endpoint: String,
    /// What to look at when access is denied.
    pub advice: &'static str,
}

impl Settings {
    pub fn read(bucket: &str) -> Result<Self> {
        let mut builder = AmazonS3Builder::new();
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let key = name.starts_with("AWS_").then(|| name.to_lowercase().parse().ok()).flatten();
            if let Some(key) = key
                && let Some(value) = variable(&name)
            {
                builder = builder.with_config(key, checked(&name, key, value)?);
            }
        }
        let is_set = |key| builder.get_config_value(&key).is_some();
        let advice = if environment::flag("AWS_SKIP_SIGNATURE") {
            "AWS_SKIP_SIGNATURE asks for anonymous access"
        } else if is_set(Key::AccessKeyId) {
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they may list and read"
        } else if is_set(Key::WebIdentityTokenFile) {
            "check that AWS_ROLE_ARN trusts this identity, and may list and read"
        } else {
            "AWS_ACCESS_KEY_ID is not set, nor AWS_SKIP_SIGNATURE for a public bucket"
        };
        let endpoint = [Key::S3Endpoint, Key::Endpoint];
        let endpoint = endpoint.iter().find_map(|key| builder.get_config_value(key));
        let endpoint = endpoint.unwrap_or_default();
        let connector = Connector::default();
        let builder = builder
            .with_bucket_name(bucket)
            .with_allow_http(endpoint.starts_with("http://"))
            .with_http_connector(connector.clone())
            // Retries are ours, the same as for the hub.
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        Ok(Self { builder, connector, endpoint, advice })
    }

    pub fn store(&self) -> Result<AmazonS3> {
        build(self.builder.clone())
    }

    /// Like `store`, for another region. It keeps the credentials of `store`, since a web identity
    /// would otherwise be exchanged in that region, whose token service may be out of reach.
    pub fn store_in(&self, region: &str, store: &AmazonS3) -> Result<AmazonS3> {
        let credentials = store.credentials().clone();
        build(self.builder.clone().with_region(region).with_credentials(credentials))
    }

    pub fn region(&self) -> String {
        self.builder.get_config_value(&Key::Region).unwrap_or_else(|| DEFAULT_REGION.to_owned())
    }
}

fn build(builder: AmazonS3Builder) -> Result<AmazonS3> {
    builder.build().map_err(|cause| InvalidSettings.because(format!("cannot set up S3: {cause}")))
}

/// object_store panics on a value that makes no valid URL or header.
fn checked(name: &str, key: Key, value: String) -> Result<String> {
    let is_valid = match key {
        Key::Endpoint | Key::S3Endpoint | Key::StsEndpoint => {
            let url = environment::endpoint(name)?.map(String::from).unwrap_or_default();
            return Ok(url.trim_end_matches('/').to_owned());
        }
        Key::Region | Key::DefaultRegion => is_word(&value),
        Key::AccessKeyId | Key::Token => value.bytes().all(|byte| byte.is_ascii_graphic()),
        _ => true,
    };
    let invalid = || InvalidSettings.because(format!("{name} has invalid characters"));
    is_valid.then_some(value).ok_or_else(invalid)
}
