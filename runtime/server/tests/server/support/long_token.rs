//! The tiny model with one very long token, which makes large replies cheap.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{copy_of_tiny_model, read_json, with};

/// The tiny model's vocabulary has room for it.
pub const LONG_TOKEN: u32 = 258;
const TOKENS_PER_MIB: usize = 256;

pub fn long_token_model() -> TempDir {
    let model = copy_of_tiny_model();
    let path = model.path().join("tokenizer.json");
    let mut tokenizer = read_json(&path);
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    let content = "~".repeat((1 << 20) / TOKENS_PER_MIB);
    added.push(with(&added[0], json!({"id": LONG_TOKEN, "content": content, "special": false})));
    std::fs::write(path, tokenizer.to_string()).unwrap();
    model
}

/// A body that /v1/completions and /detokenize both answer with just over `mib` MiB. The sockets
/// between a server and a client that does not read hold up to about 4 MiB.
pub fn long_reply(mib: usize) -> Value {
    let tokens = vec![LONG_TOKEN; mib * TOKENS_PER_MIB];
    json!({"prompt": tokens, "tokens": tokens, "echo": true, "max_tokens": 1})
}
