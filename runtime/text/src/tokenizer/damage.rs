//! Finds the damage in a `tokenizer.json` at which the `tokenizers` crate would panic, either as
//! it loads the file or on some later text.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
struct Steps {
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    post_processor: Value,
}

pub fn check(json: &str) -> Result<()> {
    let Steps { normalizer, post_processor } = serde_json::from_str(json)?;
    check_normalizer(&normalizer)?;
    check_post_processor(&post_processor)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn check_post_processor(step: &Value) -> Result<()> {
    for piece in items(&step["single"]) {
        if let Some(name) = piece["SpecialToken"]["id"].as_str() {
            let is_defined = step["special_tokens"].get(name).is_some();
            ensure!(is_defined, "its post-processor adds {name:?}, and gives it no id");
        }
    }
    items(&step["processors"]).iter().try_for_each(check_post_processor)
}

fn check_normalizer(step: &Value) -> Result<()> {
    if step["type"] == "Precompiled" {
        let text = step["precompiled_charsmap"].as_str();
        let charsmap = text.and_then(|text| BASE64_STANDARD.decode(text).ok());
        charsmap
            .and_then(|charsmap| walk_charsmap(&charsmap))
            .context("the precompiled_charsmap of its normalizer is damaged")?;
    }
    items(&step["normalizers"]).iter().try_for_each(check_normalizer)
}

/// Follows every path that a text can take, and is None if one leads out of bounds.
///
/// SentencePiece's map is the size of a trie in bytes, the trie as a double array of Darts-clone,
/// and the replacements that its leaves point into.
fn walk_charsmap(charsmap: &[u8]) -> Option<()> {
    let (size, rest) = charsmap.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let replacements = str::from_utf8(replacements).ok()?;
    let (units, []) = trie.as_chunks() else { return None };
    let unit_at = |index: usize| units.get(index).copied().map(u32::from_le_bytes).map(Unit);

    let mut is_visited = vec![false; units.len()];
    let mut nodes = vec![unit_at(0)?.offset()];
    while let Some(node) = nodes.pop() {
        if std::mem::replace(is_visited.get_mut(node)?, true) {
            continue;
        }
        for byte in 1..=usize::from(u8::MAX) {
            let unit = unit_at(node ^ byte)?;
            if unit.label() == byte {
                let child = node ^ byte ^ unit.offset();
                if unit.has_leaf() {
                    replacements.get(unit_at(child)?.value()..)?;
                }
                nodes.push(child);
            }
        }
    }
    Some(())
}

/// An element of the double array.
struct Unit(u32);

impl Unit {
    /// Set in a unit that holds a value, so that its label equals no byte.
    const IS_VALUE: u32 = 1 << 31;
    const HAS_LEAF: u32 = 1 << 8;
    const HAS_LARGE_OFFSET: u32 = 1 << 9;

    fn label(&self) -> usize {
        (self.0 & (Self::IS_VALUE | 0xff)) as usize
    }

    fn has_leaf(&self) -> bool {
        self.0 & Self::HAS_LEAF != 0
    }

    fn value(&self) -> usize {
        (self.0 & !Self::IS_VALUE) as usize
    }

    fn offset(&self) -> usize {
        let shift = if self.0 & Self::HAS_LARGE_OFFSET == 0 { 0 } else { 8 };
        ((self.0 >> 10) as usize) << shift
    }
}
