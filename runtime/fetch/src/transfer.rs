//! Moves one file into the cache, in ranges that are downloaded in parallel.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, mem};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use crate::ErrorKind::{DiskFull, Unavailable};
use crate::cache::Writer;
use crate::error::{Error, Result};
use crate::partial::Partial;
use crate::progress::{PieceProgress, Progress};
use crate::remote::{Remote, RemoteFile, Retries, within};

const PARALLEL_PIECES: usize = 4;
const WRITE_BYTES: usize = 1 << 20;

pub async fn download(
    remote: &impl Remote,
    file: &RemoteFile,
    writer: &Writer<'_>,
    progress: &Progress,
) -> Result<()> {
    let path = writer.partial(file);
    let size = file.size;
    let result = async {
        let partial = on_disk(path.clone(), move |path| Partial::open(path, size)).await?;
        let transfer =
            Transfer { remote, file, progress, partial: Arc::new(partial), path: path.clone() };
        transfer.run(writer.blob(file)).await
    };
    // A partial file that has filled the disk would keep it full for everybody else.
    result.await.inspect_err(|error| {
        if error.kind() == DiskFull {
            _ = fs::remove_file(&path);
        }
    })
}

async fn on_disk<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let task = spawn_blocking(move || work(&path).map_err(|cause| Error::cache(&path, cause)));
    task.await.map_err(|cause| Unavailable.because(cause.to_string()))?
}

/// Why a piece did not arrive.
enum PieceError {
    Failed(Error),
    RangesIgnored,
}

impl From<Error> for PieceError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Transfer<'a, R> {
    remote: &'a R,
    file: &'a RemoteFile,
    progress: &'a Progress,
    partial: Arc<Partial>,
    path: PathBuf,
}

impl<R: Remote> Transfer<'_, R> {
    async fn run(&self, blob: PathBuf) -> Result<()> {
        let missing = self.with_partial(Partial::missing).await?;
        let missing_bytes: u64 = missing.iter().map(|piece| piece.end - piece.start).sum();
        let mut resumed = self.progress.start_piece();
        resumed.set(self.file.size - missing_bytes);

        let pieces = stream::iter(missing).map(|piece| self.marked_piece(piece));
        let mut result = pieces.buffer_unordered(PARALLEL_PIECES).try_collect::<Vec<_>>().await;
        if let Err(PieceError::RangesIgnored) = result {
            resumed.set(0);
            result = self.piece(0..self.file.size).await.map(|received| vec![received]);
        }
        let pieces = result.map_err(|error| match error {
            PieceError::Failed(error) => error,
            PieceError::RangesIgnored => {
                unreachable!("the whole file is asked for without a range")
            }
        })?;
        pieces.into_iter().chain([resumed]).for_each(PieceProgress::keep);

        if let Some(expected) = &self.file.sha256 {
            let found = self.with_partial(Partial::sha256).await?;
            if found != *expected {
                _ = fs::remove_file(&self.path);
                let message = format!("it arrived with the SHA-256 {found}, not {expected}");
                return Err(Unavailable.because(message));
            }
        }
        self.with_partial(move |partial| partial.finish(&blob)).await
    }

    async fn marked_piece(&self, piece: Range<u64>) -> Result<PieceProgress<'_>, PieceError> {
        let received = self.piece(piece.clone()).await?;
        self.with_partial(move |partial| partial.mark(&piece)).await?;
        Ok(received)
    }

    /// An attempt that gets further than any before it resets the count of retries.
    async fn piece(&self, piece: Range<u64>) -> Result<PieceProgress<'_>, PieceError> {
        let mut received = self.progress.start_piece();
        let mut retries = Retries::default();
        let mut furthest = 0;
        loop {
            let error = match self.attempt(&piece, &mut received).await {
                Err(PieceError::Failed(error)) => error,
                outcome => return outcome.map(|()| received),
            };
            if received.bytes() > furthest {
                retries = Retries::default();
                furthest = received.bytes();
            }
            retries.after(error).await?;
        }
    }

    /// Resumes after the `received` bytes, and leaves that count at the bytes that are on the disk.
    async fn attempt(
        &self,
        piece: &Range<u64>,
        received: &mut PieceProgress<'_>,
    ) -> Result<(), PieceError> {
        let timeout = self.remote.timeouts().transfer;
        let length = piece.end - piece.start;
        let rest = piece.start + received.bytes()..piece.end;
        let mut body = within::<R, _>(timeout, self.remote.read(self.file, rest)).await?;
        if body.is_whole_file {
            if length != self.file.size {
                return Err(PieceError::RangesIgnored);
            }
            received.set(0);
        }
        let kept = received.bytes();
        let mut buffer = Vec::new();
        let ending = loop {
            let chunk = match within::<R, _>(timeout, body.chunks.try_next()).await {
                Ok(Some(chunk)) => chunk,
                ending => break ending.map(drop),
            };
            received.set(received.bytes() + chunk.len() as u64);
            if received.bytes() > length {
                break Ok(());
            }
            buffer.extend_from_slice(&chunk);
            if buffer.len() >= WRITE_BYTES {
                self.write(mem::take(&mut buffer), piece.start + received.bytes()).await?;
            }
        };
        let arrived = received.bytes();
        if ending.is_ok() && arrived != length {
            // A body that ends properly at the wrong length is something else: an error page, say.
            received.set(kept);
            return Err(Unavailable
                .because(format!("{arrived} bytes arrived, not {length}"))
                .into());
        }
        self.write(buffer, piece.start + arrived).await?;
        if arrived == length { Ok(()) } else { Ok(ending?) }
    }

    async fn write(&self, bytes: Vec<u8>, end: u64) -> Result<()> {
        self.with_partial(move |partial| partial.write(&bytes, end - bytes.len() as u64)).await
    }

    async fn with_partial<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Partial) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let partial = Arc::clone(&self.partial);
        on_disk(self.path.clone(), move |_| work(&partial)).await
    }
}
