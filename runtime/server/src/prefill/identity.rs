//! What two pods must have in common for the KV blocks of one to be right for the other.

use std::path::Path;

use anyhow::Result;
use inferrum_engine::BLOCK_SIZE;
use inferrum_model::{CONFIG_FILE, KvFormat, read_text};
use sha2::{Digest, Sha256};

/// Blocks are copied and sent in batches of about this size.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Identity {
    /// A line of `name=value` for each thing that must agree.
    pub text: String,
    pub block_bytes: usize,
}

impl Identity {
    /// A folder has no revision, so the files themselves are compared too. `weights` is their
    /// fingerprint.
    pub fn of(folder: &Path, weights: &[u8], format: KvFormat) -> Result<Self> {
        let config = Sha256::digest(read_text(&folder.join(CONFIG_FILE))?);
        let short =
            |digest: &[u8]| String::from_iter(digest[..8].iter().map(|byte| format!("{byte:02x}")));
        let KvFormat { dtype, layout, block_bytes } = format;
        let lines = [
            format!("config={}", short(&config)),
            format!("weights={}", short(weights)),
            format!("revision={}", inferrum_fetch::revision(folder).unwrap_or_default()),
            format!("dtype={dtype}"),
            format!("layout={layout}"),
            format!("block={BLOCK_SIZE}x{}", block_bytes / BLOCK_SIZE),
        ];
        Ok(Self { text: lines.join("\n"), block_bytes })
    }

    pub fn blocks_per_batch(&self) -> usize {
        (BATCH_BYTES / self.block_bytes).max(1)
    }
}
