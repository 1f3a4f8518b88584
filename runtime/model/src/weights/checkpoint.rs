//! Safetensors files, sharded or not.
//!
//! Tensors are read piece by piece rather than mapped: the host never holds a second copy of the
//! weights, and a file that shrinks under the reader is an error, not a SIGBUS.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::names::{self, Role};
use super::source::TensorSource;
use super::storage::{FileOffset, MXFP4_BLOCK, MXFP4_SUFFIXES, Storage};
use super::tensor::{Dtype, Encoding, Tensor};
use crate::files::{is_present, read_text, refuse_lfs_pointer};

pub const WEIGHTS_FILE: &str = "model.safetensors";
pub const WEIGHTS_INDEX_FILE: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const EXCERPT_BYTES: usize = 4096;

struct Entry {
    stored_name: String,
    file: Arc<File>,
    data_start: u64,
    info: TensorInfo,
}

pub struct Checkpoint {
    /// By [canonical name](names::canonical).
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    /// Reads and checks the headers, and no weights.
    pub fn open(folder: &Path) -> Result<Self> {
        let index = folder.join(WEIGHTS_INDEX_FILE);
        let shards = if is_present(&folder.join(WEIGHTS_FILE)) {
            BTreeSet::from([WEIGHTS_FILE.to_owned()])
        } else if is_present(&index) {
            shard_names(&index)?
        } else {
            bail!("{} has neither {WEIGHTS_FILE} nor {WEIGHTS_INDEX_FILE}", folder.display());
        };
        let mut entries = BTreeMap::new();
        for shard in shards {
            let (file, data_start, header) = open_shard(&folder.join(shard))?;
            for (stored_name, info) in header.tensors() {
                let name = names::canonical(&stored_name);
                if let Some(Entry { stored_name: other, .. }) = entries.get(&name) {
                    ensure!(
                        *other == stored_name,
                        "the checkpoint has both {other} and {stored_name}, and either could be {name}"
                    );
                }
                let file = Arc::clone(&file);
                entries.insert(name, Entry { stored_name, file, data_start, info: info.clone() });
            }
        }
        Ok(Self { entries })
    }

    /// Each tensor's name, and some bytes from its middle, in the order of the names. Training
    /// changes all of a tensor or none, so this tells checkpoints apart without reading them.
    pub fn excerpts(&self, mut visit: impl FnMut(&str, &[u8])) -> Result<()> {
        for (name, Entry { file, data_start, info, .. }) in &self.entries {
            let (start, end) = info.data_offsets;
            let mut bytes = vec![0; EXCERPT_BYTES.min(end - start)];
            let offset = data_start + ((start + end - bytes.len()) / 2) as u64;
            file.read_exact_at(&mut bytes, offset)
                .with_context(|| format!("cannot read {name}"))?;
            visit(name, &bytes);
        }
        Ok(())
    }

    /// The tensors beyond `used`, which are safe to skip. One that could change the answers, such
    /// as a further layer, a bias or an unmerged adapter, is an error.
    pub(crate) fn left_over(&self, used: &HashSet<String>) -> Result<Vec<&str>> {
        let unused = self.entries.keys().filter(|&name| !used.contains(name));
        let unused: Vec<_> = unused.map(String::as_str).collect();
        for name in &unused {
            match names::role(name) {
                Role::Decoder => {
                    bail!(
                        "the checkpoint has the tensor {name}, for which config.json has no place"
                    )
                }
                Role::Adapter => bail!(
                    "the checkpoint has the tensor {name}, which is an adapter's; merge the adapter \
                     into the weights"
                ),
                Role::Unused => {}
            }
        }
        Ok(unused)
    }

    /// The tensor of that name, if it has that shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let dtype = match self.entry(name)?.info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => bail!("the tensor {name} is {other}; only BF16, F16 and F32 are supported"),
        };
        let storage = Storage::Plain(self.offset(name, shape)?);
        Ok(Tensor::new(name, Encoding::Plain(dtype), shape, storage))
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).with_context(|| {
            let missing = format!("the tensor {name} is missing from the checkpoint");
            // A trainer that saves a wrapped module puts the wrapper's name in front.
            match self.entries.keys().find(|other| other.ends_with(name)) {
                Some(other) => format!("{missing}, which has {other} instead"),
                None => missing,
            }
        })
    }

    fn offset(&self, name: &str, shape: &[usize]) -> Result<FileOffset> {
        let Entry { file, data_start, info, .. } = self.entry(name)?;
        ensure!(
            info.shape == shape,
            "the tensor {name} has the shape {:?}, but config.json calls for {shape:?}",
            info.shape
        );
        Ok(FileOffset { file: Arc::clone(file), offset: data_start + info.data_offsets.0 as u64 })
    }
}

impl TensorSource for Checkpoint {
    fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.tensor(name, shape)
    }

    fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor> {
        let [count, rows, columns] = shape;
        ensure!(
            columns % MXFP4_BLOCK == 0,
            "the {columns} columns of {name} are no whole MXFP4 blocks"
        );
        let bytes = |suffix: &str, shape: &[usize]| {
            let name = format!("{name}{suffix}");
            let dtype = self.entry(&name)?.info.dtype;
            ensure!(dtype == safetensors::Dtype::U8, "the tensor {name} is {dtype}, not U8");
            self.offset(&name, shape)
        };
        let blocks =
            bytes(MXFP4_SUFFIXES[0], &[count, rows, columns / MXFP4_BLOCK, MXFP4_BLOCK / 2])?;
        let scales = bytes(MXFP4_SUFFIXES[1], &[count, rows, columns / MXFP4_BLOCK])?;
        Ok(Tensor::new(name, Encoding::Mxfp4, &shape, Storage::Mxfp4 { blocks, scales }))
    }
}

/// The files of a sharded checkpoint that serving reads. That leaves out those with nothing but,
/// say, a vision tower.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let Index { mut weight_map } = serde_json::from_str(&read_text(index)?)
        .with_context(|| format!("{} is invalid", index.display()))?;
    weight_map.retain(|tensor, _| names::role(&names::canonical(tensor)) != Role::Unused);
    let names: BTreeSet<_> = weight_map.into_values().collect();
    for name in &names {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "{} names {name}, which is outside the model's folder", index.display());
    }
    Ok(names)
}

/// The file, the offset at which its data starts, and its header.
fn open_shard(path: &Path) -> Result<(Arc<File>, u64, Metadata)> {
    let name = path.display();
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    let file_size = file.metadata()?.len();
    let read = |bytes: &mut [u8], offset: u64| {
        let end = offset + bytes.len() as u64;
        ensure!(end <= file_size, "{name} is cut off: it has only {file_size} bytes");
        file.read_exact_at(bytes, offset).with_context(|| format!("cannot read {name}"))
    };

    let mut start = [0; size_of::<u64>()];
    read(&mut start, 0)?;
    refuse_lfs_pointer(path, &start)?;
    let header_size = u64::from_le_bytes(start);
    ensure!(header_size <= MAX_HEADER_BYTES, "{name} is not a safetensors file");
    let mut header = vec![0; header_size as usize];
    read(&mut header, start.len() as u64)?;
    let header: Metadata =
        serde_json::from_slice(&header).with_context(|| format!("{name} has an invalid header"))?;

    let data_start = start.len() as u64 + header_size;
    let expected = data_start.saturating_add(header.data_len() as u64);
    ensure!(file_size >= expected, "{name} is cut off: it has {file_size} of {expected} bytes");
    Ok((Arc::new(file), data_start, header))
}
