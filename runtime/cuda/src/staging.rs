//! The way of the weights to the device.
//!
//! They go through two pinned buffers: threads read the next piece from disk into one while the
//! other is being copied. The host never holds more than those two pieces, and what the threads need
//! to fill one.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use inferrum_model::in_parallel;

use crate::driver::{DeviceMemory, Event, Pinned, Stream};

/// For whole models. It must hold a strip of 32 rows.
pub(crate) const PIECE_BYTES: usize = 32 << 20;
/// One thread cannot copy out of the page cache as fast as PCIe takes it, let alone reorder it.
const READERS: usize = 8;

pub(crate) struct Staging {
    stream: Arc<Stream>,
    /// Each with the event that follows its last copy. The first is the next to be filled.
    pieces: [(Pinned, Event); 2],
    piece_bytes: usize,
}

/// What one thread reads at once: some of a source's units, such as rows or strips.
pub(crate) struct Chunk<S> {
    pub source: S,
    pub units: Range<usize>,
    bytes: usize,
}

impl Staging {
    pub fn new(stream: &Arc<Stream>, piece_bytes: usize) -> Result<Self> {
        let piece =
            || anyhow::Ok((Pinned::new(stream.gpu(), piece_bytes)?, Event::new(stream.gpu())?));
        Ok(Self { stream: Arc::clone(stream), pieces: [piece()?, piece()?], piece_bytes })
    }

    /// Cuts `count` units into chunks of up to `most`, or of fewer if a piece would not hold one
    /// such for each thread.
    pub fn chunks<S: Copy>(
        &self,
        source: S,
        count: usize,
        unit_bytes: usize,
        most: usize,
    ) -> Vec<Chunk<S>> {
        let each = (self.piece_bytes / READERS / unit_bytes).min(most).max(1);
        let chunk = |first: usize| {
            let units = first..count.min(first + each);
            Chunk { source, bytes: units.len() * unit_bytes, units }
        };
        (0..count).step_by(each).map(chunk).collect()
    }

    /// Puts the chunks end to end at the start of `to`. It returns what `fill` did for each.
    pub fn upload<S: Sync, T: Send>(
        &mut self,
        mut chunks: &[Chunk<S>],
        to: &DeviceMemory,
        fill: impl Fn(&Chunk<S>, &mut [u8]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        let mut offset = 0;
        while !chunks.is_empty() {
            let (piece, copied) = &mut self.pieces[0];
            copied.wait()?;
            let mut room = piece.bytes();
            let mut batch = Vec::new();
            for chunk in chunks.iter().take(READERS) {
                let Some(bytes) = room.split_off_mut(..chunk.bytes) else { break };
                batch.push((chunk, bytes));
            }
            ensure!(!batch.is_empty(), "a weight's rows are too long to load");
            let len = self.piece_bytes - room.len();
            chunks = &chunks[batch.len()..];
            results.extend(in_parallel(batch, |(chunk, bytes)| fill(chunk, bytes))?);
            // SAFETY: the piece is next touched after the wait for this event.
            unsafe { self.stream.upload(&piece.bytes()[..len], to, offset) }?;
            self.stream.record(copied)?;
            self.pieces.swap(0, 1);
            offset += len;
        }
        Ok(results)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The last pieces may still be on their way.
        _ = self.stream.synchronize();
    }
}
