//! Reads a folder of keys, laid out as the kubelet mounts a Secret.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use inferrum_model::read_text;

/// More than this would not fit a request's headers.
const MAX_KEY_BYTES: u64 = 16 << 10;

/// By the names of the files.
#[derive(Clone, Default, PartialEq)]
pub struct Contents {
    pub keys: BTreeMap<String, String>,
    /// Why each of the other files is no key.
    pub unusable: BTreeMap<String, String>,
}

/// The kubelet swaps all files at once and deletes the old ones, so a read that meets the swap may
/// miss a key that was never removed. The next read has it.
pub fn read(folder: &Path) -> Result<Contents> {
    let first = read_once(folder)?;
    if first.unusable.is_empty() { Ok(first) } else { read_once(folder) }
}

fn read_once(folder: &Path) -> Result<Contents> {
    let cannot_read = || format!("cannot read {}", folder.display());
    let mut contents = Contents::default();
    for entry in fs::read_dir(folder).with_context(cannot_read)? {
        let entry = entry.with_context(cannot_read)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // The kubelet's own entries start with two dots, and an editor's with one.
        if name.starts_with('.') {
            continue;
        }
        match read_key(&entry.path()) {
            Ok(key) => contents.keys.insert(name, key),
            Err(why) => contents.unusable.insert(name, format!("{why:#}")),
        };
    }
    Ok(contents)
}

fn read_key(file: &Path) -> Result<String> {
    let metadata = fs::metadata(file)?;
    ensure!(metadata.is_file(), "it is no file");
    ensure!(metadata.len() <= MAX_KEY_BYTES, "it is longer than {MAX_KEY_BYTES} bytes");
    let key = read_text(file)?.trim().to_owned();
    ensure!(!key.is_empty(), "it is empty");
    ensure!(!key.contains(char::is_control), "it has several lines, or a control character");
    Ok(key)
}
