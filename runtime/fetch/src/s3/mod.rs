//! Models under a prefix in an S3 bucket.

mod settings;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt};
use inferrum_model::CONFIG_FILE;
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

use self::settings::Settings;
use crate::ErrorKind::{AccessDenied, InvalidSettings, NotFound};
use crate::cache::Cache;
use crate::environment::cache_home;
use crate::error::{Error, Result};
use crate::files::Contents;
use crate::remote::{Body, Patience, Remote, RemoteFile, is_word, sha256};
use crate::{files, network, snapshot};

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

    pub(crate) async fn fetch(&self, contents: Contents) -> Result<PathBuf> {
        let Settings { store, endpoint, advice } = Settings::read(&self.bucket)?;
        let place = sha256(&format!("{endpoint}\n{}\n{}", self.bucket, self.key));
        let model = format!("{}--{}", self.bucket, &place[..16]);
        let cache = Cache::new(cache_home()?.join("inferrum/s3"), &model, "latest");
        let bucket = Bucket { store, prefix: &self.key, advice, objects: BTreeMap::new() };
        snapshot::fetch(bucket, &cache, contents).await
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.key)
    }
}

struct Bucket<'a> {
    store: AmazonS3,
    prefix: &'a Key,
    advice: &'static str,
    /// The model's objects by name, as last listed.
    objects: BTreeMap<String, ObjectMeta>,
}

impl Remote for Bucket<'_> {
    const NAME: &'static str = "the store";
    const IS_MUTABLE: bool = true;

    fn patience(&self) -> Patience {
        Patience::default()
    }

    async fn pin(&mut self) -> Result<String> {
        let listing = self.store.list_with_delimiter(Some(self.prefix)).await;
        let objects = listing.map_err(|cause| explain(&cause, self.advice))?.objects;
        let named = objects.into_iter().filter_map(|object| {
            let name = object.location.filename()?.to_owned();
            let is_used =
                name.ends_with(".safetensors") || files::fixed_names().any(|used| used == name);
            is_used.then_some((name, object))
        });
        self.objects = named.collect();
        if !self.objects.contains_key(CONFIG_FILE) {
            return Err(NotFound.because(format!("there is no {CONFIG_FILE} under that prefix")));
        }
        let blobs: String = self.objects.iter().map(|(name, object)| blob(name, object)).collect();
        Ok(sha256(&blobs)[..40].to_owned())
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
        let (listed, advice) = (&self.objects[&file.name], self.advice);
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

/// object_store gives the status of a failed listing only in its message.
fn explain(cause: &object_store::Error, advice: &str) -> Error {
    let text = network::describe(cause);
    let between = |start, end| Some(text.split_once(start)?.1.split_once(end)?.0);
    let status = between("status code: ", " ").unwrap_or_default();
    let code = between("<Code>", "</Code>").unwrap_or(status);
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
