//! A file that is being downloaded: room for its bytes, and then one byte for each of its pieces,
//! which is 1 once that piece is on the disk. That is all that a later process needs to resume.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::remote::hex;

const MIB: u64 = 1 << 20;

pub struct Partial {
    file: File,
    path: PathBuf,
    size: u64,
}

impl Partial {
    /// Allocates the whole file where the file system can, so that a full disk shows before the download.
    pub fn open(path: &Path, size: u64) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let partial = Self { file, path: path.to_owned(), size };
        let length = size.saturating_add(partial.pieces());
        if partial.file.metadata()?.len() != length {
            partial.file.set_len(0)?;
            match fallocate(&partial.file, FallocateFlags::empty(), 0, length) {
                Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(cause.into()),
                _ => partial.file.set_len(length),
            }?;
        }
        Ok(partial)
    }

    /// Few enough for the hub's limit on requests, and small enough to lose little in a crash.
    fn piece_size(&self) -> u64 {
        self.size.div_ceil(32).clamp(4 * MIB, 256 * MIB)
    }

    fn pieces(&self) -> u64 {
        self.size.div_ceil(self.piece_size())
    }

    pub fn missing(&self) -> io::Result<Vec<Range<u64>>> {
        let mut marks = vec![0; self.pieces() as usize];
        self.file.read_exact_at(&mut marks, self.size)?;
        let starts = (0..self.size).step_by(self.piece_size() as usize).zip(marks);
        let unmarked = starts.filter(|&(_, mark)| mark != 1);
        Ok(unmarked.map(|(start, _)| start..self.size.min(start + self.piece_size())).collect())
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// The data is flushed first, so that a mark is true even after a power cut.
    pub fn mark(&self, piece: &Range<u64>) -> io::Result<()> {
        self.file.sync_data()?;
        self.write(&[1], self.size + piece.start / self.piece_size())
    }

    pub fn sha256(&self) -> io::Result<String> {
        let mut context = Context::new(&SHA256);
        let mut buffer = vec![0; MIB as usize];
        for offset in (0..self.size).step_by(buffer.len()) {
            let block = &mut buffer[..MIB.min(self.size - offset) as usize];
            self.file.read_exact_at(block, offset)?;
            context.update(block);
        }
        Ok(hex(context.finish().as_ref()))
    }

    pub fn finish(&self, blob: &Path) -> io::Result<()> {
        self.file.set_len(self.size)?;
        self.file.sync_all()?;
        fs::rename(&self.path, blob)
    }
}
