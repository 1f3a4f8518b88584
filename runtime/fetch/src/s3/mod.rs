//! Models under a prefix in an S3 bucket.

mod connector;
mod settings;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt};
use inferrum_model::{ADDITIONAL_TEMPLATES_FOLDER, CONFIG_FILE};
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{GetOptions, ListResult, ObjectMeta, ObjectStore};
use tracing::info;

use self::settings::Settings;
use crate::ErrorKind::{AccessDenied, InvalidSettings, NotFound};
use crate::cache::Cache;
use crate::environment::cache_home;
use crate::error::{Error, Result};
use crate::remote::{Body, Remote, RemoteFile, Timeouts, is_word, sha256};
use crate::snapshot::{self, Request};
use crate::{files, network};

#[derive(Debug, PartialEq)]
pub struct Prefix {
    bucket: String,
    key: Key,
}

impl Prefix {
    /// Reads `bucket[/prefix]`.
    pub fn parse(text: &str) -> Option<Self> {
        let (bucket, key) = text.split_once('/').unwrap_or((text, ""));
        let key = Key::parse(key).ok()?;
        is_word(bucket).then(|| Self { bucket: bucket.to_owned(), key })
    }

    pub(crate) async fn fetch(&self, request: Request<'_>) -> anyhow::Result<PathBuf> {
        let settings = Settings::read(&self.bucket)?;
        let place = sha256(&format!("{}\n{}\n{}", settings.endpoint, self.bucket, self.key));
        let model = format!("{}--{}", self.bucket, &place[..16]);
        let cache = Cache::new(cache_home()?.join("inferrum/s3"), &model, "latest");
        let bucket = Bucket {
            store: settings.store()?,
            region: settings.region(),
            settings,
            prefix: &self.key,
            objects: BTreeMap::new(),
        };
        snapshot::fetch(bucket, &cache, request).await
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.key)
    }
}

struct Bucket<'a> {
    store: AmazonS3,
    /// The region that `store` addresses and signs for.
    region: String,
    settings: Settings,
    prefix: &'a Key,
    /// The model's objects by their path beneath the prefix, as last listed.
    objects: BTreeMap<String, ObjectMeta>,
}

impl Bucket<'_> {
    /// Lists `folder`, in the bucket's own region if a refusal names another one than ours.
    async fn list(&mut self, folder: &Key) -> Result<ListResult> {
        let mut listing = self.store.list_with_delimiter(Some(folder)).await;
        if let Err(refusal) = &listing
            && let Some(region) = self.other_region(refusal)
        {
            info!("the bucket is in {region}, not in {}; going there", self.region);
            self.store = self.settings.store_in(&region, &self.store)?;
            self.region = region;
            listing = self.store.list_with_delimiter(Some(folder)).await;
        }
        listing.map_err(|cause| explain(&cause, self.settings.advice))
    }

    /// A redirect names the region in a header. A refused signature may name it only in its body.
    fn other_region(&self, refusal: &object_store::Error) -> Option<String> {
        let in_body =
            || Some(between(&network::describe(refusal), "<Region>", "</Region>")?.into());
        let region = self.settings.connector.take_bucket_region().or_else(in_body)?;
        // It becomes part of a host's name.
        let is_label = is_word(&region) && !region.contains('.');
        (is_label && region != self.region).then_some(region)
    }

    /// A digest that changes whenever one of the chosen objects does.
    fn digest(&self, is_chosen: impl Fn(&str) -> bool) -> String {
        let chosen = self.objects.iter().filter(|(name, _)| is_chosen(name));
        let blobs: String = chosen.map(|(name, object)| blob(name, object)).collect();
        sha256(&blobs)[..40].to_owned()
    }
}

impl Remote for Bucket<'_> {
    const NAME: &'static str = "the store";
    const IS_MUTABLE: bool = true;

    fn timeouts(&self) -> Timeouts {
        Timeouts::default()
    }

    async fn pin(&mut self) -> Result<String> {
        let listing = self.list(self.prefix).await?;
        let mut objects = listing.objects;
        let is_templates = |folder: &&Key| folder.filename() == Some(ADDITIONAL_TEMPLATES_FOLDER);
        if let Some(folder) = listing.common_prefixes.iter().find(is_templates) {
            objects.extend(self.list(folder).await?.objects);
        }
        let named = objects.into_iter().filter_map(|object| {
            let name = Key::from_iter(object.location.prefix_match(self.prefix)?).to_string();
            let is_used = name.ends_with(".safetensors")
                || files::is_extra_template(&name)
                || files::fixed_names().any(|used| used == name);
            is_used.then_some((name, object))
        });
        self.objects = named.collect();
        if !self.objects.contains_key(CONFIG_FILE) {
            return Err(NotFound.because(format!("there is no {CONFIG_FILE} under that prefix")));
        }
        Ok(self.digest(|_| true))
    }

    fn revision_without_extra_templates(&self) -> String {
        self.digest(|name| !files::is_extra_template(name))
    }

    async fn list_templates(&self) -> Vec<String> {
        self.objects
            .keys()
            .filter(|name| name.starts_with(ADDITIONAL_TEMPLATES_FOLDER))
            .cloned()
            .collect()
    }

    async fn find(&self, name: &str) -> Result<Option<RemoteFile>> {
        Ok(self.objects.get(name).map(|object| RemoteFile {
            name: name.to_owned(),
            size: object.size,
            blob: blob(name, object),
            sha256: None,
        }))
    }

    async fn read(&self, file: &RemoteFile, range: Range<u64>) -> Result<Body> {
        let listed = &self.objects[&file.name];
        let advice = self.settings.advice;
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let answer = self.store.get_opts(&listed.location, options).await;
        let answer = answer.map_err(|cause| explain(&cause, advice))?;
        // Checked here and not by If-Match, which some stores ignore.
        if blob(&file.name, &answer.meta) != file.blob {
            return Err(NotFound.because("the object that was listed has been replaced"));
        }
        let chunks = answer.into_stream().map_err(move |cause| explain(&cause, advice)).boxed();
        Ok(Body { chunks, is_whole_file: false })
    }
}

fn blob(name: &str, object: &ObjectMeta) -> String {
    let version = match &object.e_tag {
        Some(tag) => tag.trim_matches('"').to_owned(),
        None => object.last_modified.timestamp().to_string(),
    };
    sha256(&format!("{name}\n{}\n{version}", object.size))
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// object_store gives the status of a failed listing only in its message.
fn explain(cause: &object_store::Error, advice: &str) -> Error {
    let text = network::describe(cause);
    let status = between(&text, "status code: ", " ").unwrap_or_default();
    let code = between(&text, "<Code>", "</Code>").unwrap_or(status);
    let region = "check AWS_REGION and AWS_ENDPOINT_URL";
    match (status, code) {
        (_, "NoSuchBucket") => NotFound.because("there is no such bucket"),
        ("404", _) => NotFound.because(format!("the store does not have it ({code})")),
        ("401" | "403", _)
        | (_, "ExpiredToken" | "ExpiredTokenException" | "InvalidToken" | "InvalidIdentityToken") => {
            AccessDenied.because(format!("access is denied ({code}): {advice}"))
        }
        (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
            InvalidSettings.because(format!("the store answered {code}: {region}"))
        }
        _ if text.contains("redirect without LOCATION") => {
            InvalidSettings.because(format!("the bucket is in another region: {region}"))
        }
        // Without credentials, object_store asks the cloud's machine for its role.
        _ if text.contains("/latest/api/token") => {
            network::failure(Bucket::NAME, cause).about(advice)
        }
        _ => network::failure(Bucket::NAME, cause),
    }
}
