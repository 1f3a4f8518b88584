//! Settings from environment variables.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::{env, io};

use rustix::fs::{Access, access};
use url::Url;

use crate::ErrorKind::InvalidSettings;
use crate::error::{Error, Result};

/// Empty means unset. Trimmed, since a Secret that is made from a file ends in a newline.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn flag(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub fn path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A path in which `~` and `$NAME` are expanded, as `huggingface_hub` does: a Dockerfile or a pod's
/// `env` sets them with no shell in between.
pub fn expanded_path(name: &str) -> Option<PathBuf> {
    let path = path(name)?;
    let Some(text) = path.to_str() else { return Some(path) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok());
    Some(expanded.as_ref().into())
}

pub fn endpoint(name: &str) -> Result<Option<Url>> {
    let parse = |text: String| {
        let url = Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        // The value is not shown, since it may hold a password.
        url.ok_or_else(|| InvalidSettings.because(format!("{name} is no http:// or https:// URL")))
    };
    variable(name).map(parse).transpose()
}

/// `XDG_CACHE_HOME`, `~/.cache`, or a private temporary folder for a user with no usable home.
pub fn cache_home() -> Result<PathBuf> {
    if let Some(folder) = path("XDG_CACHE_HOME") {
        return Ok(folder);
    }
    let is_usable =
        |home: &PathBuf| home.join(".cache").is_dir() || access(home, Access::WRITE_OK).is_ok();
    if let Some(home) = env::home_dir().filter(is_usable) {
        return Ok(home.join(".cache"));
    }
    let user = rustix::process::geteuid().as_raw();
    let folder = env::temp_dir().join(format!("inferrum-{user}"));
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    let checked = created.and_then(|()| match fs::symlink_metadata(&folder)?.uid() {
        owner if owner == user => Ok(()),
        _ => Err(io::Error::other("it belongs to another user")),
    });
    checked.map_err(|cause| Error::cache(&folder, cause).about("XDG_CACHE_HOME is not set"))?;
    Ok(folder)
}
