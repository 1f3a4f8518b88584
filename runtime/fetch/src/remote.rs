//! What a download needs from the hub or from S3, and how it retries after their failures.

use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::ErrorKind::Unavailable;
use crate::error::{Error, Remedy, Result};

pub trait Remote {
    /// For messages: "the hub".
    const NAME: &str;
    /// Whether a revision's files can be overwritten while they are being fetched.
    const IS_MUTABLE: bool;

    fn timeouts(&self) -> Timeouts;

    /// The current revision, to which `find` and `read` refer from now on.
    async fn pin(&mut self) -> Result<String>;

    /// The current revision's name in a cache that was filled without the extra chat templates.
    fn revision_without_extra_templates(&self) -> String;

    /// The paths of the files in the folder of additional chat templates.
    async fn list_templates(&self) -> Vec<String>;

    async fn find(&self, name: &str) -> Result<Option<RemoteFile>>;

    async fn read(&self, file: &RemoteFile, range: Range<u64>) -> Result<Body>;
}

#[derive(Clone)]
pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    /// Its name in the cache, which differs whenever the contents do.
    pub blob: String,
    pub sha256: Option<String>,
}

pub struct Body {
    pub chunks: BoxStream<'static, Result<Bytes>>,
    /// The server has ignored the range.
    pub is_whole_file: bool,
}

/// How long a server may be silent.
#[derive(Clone, Copy)]
pub struct Timeouts {
    /// When it is asked about a file.
    pub lookup: Duration,
    /// When it is sending one.
    pub transfer: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { lookup: Duration::from_secs(20), transfer: Duration::from_secs(60) }
    }
}

pub async fn within<R: Remote, T>(
    limit: Duration,
    answer: impl Future<Output = Result<T>>,
) -> Result<T> {
    let silent =
        |_| Unavailable.because(format!("{} sent nothing for {} s", R::NAME, limit.as_secs()));
    timeout(limit, answer).await.map_err(silent)?
}

/// The failures in a row of one operation.
#[derive(Default)]
pub struct Retries(u32);

impl Retries {
    const MAX_RETRIES: u32 = 4;
    const FIRST_PAUSE: Duration = Duration::from_millis(500);
    /// Twice the five minutes over which the hub counts requests.
    const LONGEST_PAUSE: Duration = Duration::from_secs(600);

    /// Waits until it is time to try again, or gives `error` back.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        if error.kind() != Unavailable || self.0 == Self::MAX_RETRIES {
            return Err(error);
        }
        let backoff = Self::FIRST_PAUSE * (1 << self.0);
        let pause = match error.remedy {
            Some(Remedy::RetryAfter(asked)) => asked.clamp(backoff, Self::LONGEST_PAUSE),
            _ => backoff,
        };
        warn!("{error}; trying again in {pause:?}");
        self.0 += 1;
        sleep(pause).await;
        Ok(())
    }
}

pub fn sha256(text: &str) -> String {
    hex(digest(&SHA256, text.as_bytes()).as_ref())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        _ = write!(text, "{byte:02x}");
        text
    })
}

/// Whether `word`, which someone else chose, is safe as one component of a path or URL.
pub fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}
