//! Brings the files of one revision into the cache, or falls back on those of the last one.

use std::collections::BTreeMap;
use std::path::PathBuf;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::HumanBytes;
use inferrum_model::{CONFIG_FILE, Config, TOKENIZER_FILE, WEIGHTS_FILE, WEIGHTS_INDEX_FILE};
use tracing::{info, warn};

use crate::ErrorKind::{InvalidSettings, NotFound, Unavailable};
use crate::cache::{Cache, Writer};
use crate::error::{Error, Result};
use crate::files::Contents;
use crate::progress::Progress;
use crate::remote::{Remote, RemoteFile, Retries, within};
use crate::{files, transfer};

const PARALLEL_FILES: usize = 4;
const PARALLEL_LOOKUPS: usize = 16;
/// How often a download starts, if its files keep changing.
const ROUNDS: usize = 3;

pub async fn fetch<R: Remote>(mut remote: R, cache: &Cache, contents: Contents) -> Result<PathBuf> {
    cache.share();
    let error = match current(&mut remote, cache, contents).await {
        Ok(folder) => return Ok(folder),
        Err(error) => error,
    };
    match cache.last_complete() {
        // The second is a certificate that is not trusted, as behind a captive portal.
        Some(folder) if matches!(error.kind(), Unavailable | InvalidSettings) => {
            warn!("{error}; using the model in the cache");
            Ok(folder)
        }
        _ => Err(error),
    }
}

async fn current<R: Remote>(remote: &mut R, cache: &Cache, contents: Contents) -> Result<PathBuf> {
    // With a model to fall back on, an outage should delay the start as little as it can.
    let mut revision = pin(remote, cache.last_complete().is_none()).await?;
    for _ in 0..ROUNDS {
        let result = Snapshot { remote: &*remote, cache, revision: &revision }.fill(contents).await;
        if R::IS_MUTABLE
            && let Ok(latest) = pin(remote, false).await
            && latest != revision
        {
            warn!("the model's files changed during the download; starting again");
            revision = latest;
            continue;
        }
        result?;
        // The reference must go on leading to a snapshot that can be served.
        if contents == Contents::Whole
            && let Err(error) = cache.remember(&revision).await
        {
            warn!("{error}; the model may not start while {} is down", R::NAME);
        }
        return Ok(cache.snapshot(&revision));
    }
    Err(Unavailable.because("the model's files keep changing"))
}

async fn pin<R: Remote>(remote: &mut R, insist: bool) -> Result<String> {
    let mut retries = Retries::default();
    loop {
        match within::<R, _>(remote.patience().lookup, remote.pin()).await {
            Err(error) if insist => retries.after(error).await?,
            result => return result,
        }
    }
}

struct Snapshot<'a, R> {
    remote: &'a R,
    cache: &'a Cache,
    revision: &'a str,
}

impl<R: Remote> Snapshot<'_, R> {
    async fn fill(&self, contents: Contents) -> Result<()> {
        let folder = self.cache.snapshot(self.revision);
        let found = try_join_all(files::fixed_names().map(|name| self.find(name))).await?;
        let mut small: BTreeMap<_, _> =
            found.into_iter().flatten().map(|file| (file.name.clone(), file)).collect();
        let absent = |name: &str| NotFound.because(format!("it has no {name}"));

        let config = small.remove(CONFIG_FILE).ok_or_else(|| absent(CONFIG_FILE))?;
        self.store(vec![config], false).await?;
        // An unsupported model is refused before anything large is fetched.
        Config::load(&folder).map_err(Error::invalid_model)?;
        if contents == Contents::WithoutWeights {
            small.retain(|name, _| name != WEIGHTS_FILE && name != WEIGHTS_INDEX_FILE);
            return self.store(small.into_values().collect(), false).await;
        }

        small.get(TOKENIZER_FILE).ok_or_else(|| absent(TOKENIZER_FILE))?;
        let single = small.remove(WEIGHTS_FILE);
        if single.is_some() {
            small.remove(WEIGHTS_INDEX_FILE);
        } else if !small.contains_key(WEIGHTS_INDEX_FILE) {
            return Err(absent(&format!("{WEIGHTS_FILE} or {WEIGHTS_INDEX_FILE}")));
        }
        self.store(small.into_values().collect(), false).await?;

        let weights = match single {
            Some(file) => vec![file],
            None => {
                let lookups = stream::iter(files::shards(&folder)?).map(|name| async move {
                    self.find(&name).await?.ok_or_else(|| absent(&name))
                });
                lookups.buffered(PARALLEL_LOOKUPS).try_collect().await?
            }
        };
        self.store(weights, true).await
    }

    async fn find(&self, name: &str) -> Result<Option<RemoteFile>> {
        let mut retries = Retries::default();
        loop {
            match within::<R, _>(self.remote.patience().lookup, self.remote.find(name)).await {
                Err(error) => retries.after(error.about(name)).await?,
                found => return found,
            }
        }
    }

    /// Writes nothing if the files are there, so a warm cache may be read-only.
    async fn store(&self, mut files: Vec<RemoteFile>, are_last: bool) -> Result<()> {
        files.retain(|file| !self.cache.has(self.revision, file));
        if files.is_empty() {
            return Ok(());
        }
        let writer = self.cache.lock().await?;
        if are_last {
            writer.sweep(&files);
        }
        // Files with the same contents share a blob.
        let missing = files.iter().filter(|file| !writer.has_blob(file));
        let missing: BTreeMap<_, _> = missing.map(|file| (&file.blob, file)).collect();
        let sizes = missing.values().map(|file| file.size);
        let progress = Progress::new(sizes.fold(0, u64::saturating_add));
        let downloads: Vec<_> =
            missing.into_values().map(|file| self.download(file, &writer, &progress)).collect();
        let downloads = stream::iter(downloads).buffer_unordered(PARALLEL_FILES);
        progress.show(downloads.try_collect::<()>()).await?;
        files.iter().try_for_each(|file| writer.link(self.revision, file))
    }

    async fn download(
        &self,
        file: &RemoteFile,
        writer: &Writer<'_>,
        progress: &Progress,
    ) -> Result<()> {
        progress.aside(|| info!("downloading {} ({})", file.name, HumanBytes(file.size)));
        let result = transfer::download(self.remote, file, writer, progress).await;
        result.map_err(|error| error.about(&file.name))
    }
}
