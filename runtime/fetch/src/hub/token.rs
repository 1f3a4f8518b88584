//! The access token, found where `huggingface_hub` finds it.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::Path;

use reqwest::header::HeaderValue;
use tracing::warn;

use crate::ErrorKind::InvalidSettings;
use crate::environment;
use crate::error::Result;

/// In order of precedence.
const VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];

pub struct Token {
    /// The value of `Authorization`.
    pub header: HeaderValue,
    /// Where it was found, for messages.
    pub origin: String,
}

impl Token {
    /// The token in the environment, or else the one that `hf auth login` has saved in `file`.
    pub fn find(file: Option<&Path>) -> Result<Option<Self>> {
        if environment::flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        let in_variable = |name: &str| Some(Self::new(&environment::variable(name)?, name.into()));
        let in_file = |file: &Path| {
            Some(Self::new(&read_saved(file)?, format!("the token in {}", file.display())))
        };
        VARIABLES.into_iter().find_map(in_variable).or_else(|| in_file(file?)).transpose()
    }

    fn new(secret: &str, origin: String) -> Result<Self> {
        let invalid = |_| InvalidSettings.because(format!("{origin} has invalid characters"));
        let mut header = HeaderValue::try_from(format!("Bearer {secret}")).map_err(invalid)?;
        header.set_sensitive(true);
        Ok(Self { header, origin })
    }
}

/// A file that cannot be read is no error, since a public model needs no token.
fn read_saved(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).inspect_err(|cause| {
        if cause.kind() != NotFound {
            warn!("cannot read the token in {}: {cause}", file.display());
        }
    });
    Some(text.ok()?.trim().to_owned()).filter(|secret| !secret.is_empty())
}
