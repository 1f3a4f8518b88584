//! Models on the Hugging Face Hub, kept in the cache that its other clients use.

mod client;

use std::fmt;
use std::path::PathBuf;

use self::client::Hub;
use crate::ErrorKind::NotFound;
use crate::cache::Cache;
use crate::environment::{self, cache_home};
use crate::error::Result;
use crate::files::Contents;
use crate::remote::is_word;
use crate::snapshot;

#[derive(Debug, PartialEq)]
pub struct Repository {
    pub owner: String,
    pub name: String,
    pub revision: String,
}

impl Repository {
    /// Reads `owner/name[@revision]`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = id.split_once('/')?;
        let valid = [owner, name].into_iter().chain(revision.split('/')).all(is_word);
        valid.then(|| Self { owner: owner.into(), name: name.into(), revision: revision.into() })
    }

    pub(crate) async fn fetch(&self, contents: Contents) -> Result<PathBuf> {
        let root =
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(environment::path);
        let root = root.map_or_else(|| home().map(|home| home.join("hub")), Ok)?;
        let model = format!("models--{}--{}", self.owner, self.name);
        let cache = Cache::new(root, &model, &self.revision);
        if environment::flag("HF_HUB_OFFLINE") {
            let absent = || NotFound.because("it is not in the cache, and HF_HUB_OFFLINE is set");
            return cache.last_complete().ok_or_else(absent);
        }
        snapshot::fetch(Hub::new(self)?, &cache, contents).await
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}@{}", self.owner, self.name, self.revision)
    }
}

fn home() -> Result<PathBuf> {
    environment::path("HF_HOME").map_or_else(|| Ok(cache_home()?.join("huggingface")), Ok)
}

/// `HF_TOKEN`, or else what `hf auth login` has saved, with where it came from.
fn token() -> Option<(String, String)> {
    if environment::flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    if let Some(token) = environment::variable("HF_TOKEN") {
        return Some((token, "HF_TOKEN".to_owned()));
    }
    let path = environment::path("HF_TOKEN_PATH").or_else(|| Some(home().ok()?.join("token")))?;
    let token = std::fs::read_to_string(&path).ok()?.trim().to_owned();
    (!token.is_empty()).then(|| (token, format!("the token in {}", path.display())))
}
