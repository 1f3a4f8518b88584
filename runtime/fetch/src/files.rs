//! The files that serving reads.

use std::collections::BTreeSet;
use std::path::Path;

use inferrum_model::{
    CHAT_TEMPLATE_FILE, CONFIG_FILE, GENERATION_CONFIG_FILE, SPECIAL_TOKENS_FILE,
    TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, WEIGHTS_INDEX_FILE, shard_names,
};

use crate::error::{Error, Result};

/// How much of a model to fetch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Whole,
    /// The config, and whichever of the other small files there are.
    WithoutWeights,
}

pub const OPTIONAL: [&str; 4] =
    [TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE, GENERATION_CONFIG_FILE];

/// All but the shards, which the index names.
pub fn fixed_names() -> impl Iterator<Item = &'static str> {
    [CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, WEIGHTS_INDEX_FILE].into_iter().chain(OPTIONAL)
}

/// The shards that the index in `folder` names.
pub fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    shard_names(&folder.join(WEIGHTS_INDEX_FILE)).map_err(Error::invalid_model)
}

/// Whether a snapshot can be served. Weights are fetched last, so the optional files are there too.
pub fn is_complete(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let has_shards = || shards(folder).is_ok_and(|names| names.iter().all(|name| has(name)));
    has(CONFIG_FILE) && has(TOKENIZER_FILE) && (has(WEIGHTS_FILE) || has_shards())
}
