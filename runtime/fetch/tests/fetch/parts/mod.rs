//! The servers that the tests start, and what the tests have in common.

mod seaweed;
mod tls;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use inferrum_fetch::ErrorKind;
use inferrum_testing::{Hub, Relay, SHARDS, copy_of_tiny_model, eventually, files_in, walk};
use tempfile::TempDir;

pub use self::seaweed::{Bucket, KEYS};
pub use self::tls::Tls;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_fetch-model");
pub const MIB: usize = 1 << 20;
/// What `large_model` adds to each shard: 11 pieces and 3.
pub const PADDING: [usize; 2] = [40 * MIB, 8 * MIB];

pub enum Store {
    Hub(Hub),
    S3(Bucket),
}

/// Where a model comes from, the way there, and the volume that it is cached on.
pub struct Origin {
    pub store: Store,
    pub relay: Relay,
    pub model: String,
    pub volume: TempDir,
}

impl Origin {
    pub fn hub() -> Self {
        let hub = Hub::start();
        Self::new(Relay::to(hub.port), Store::Hub(hub), "hf://org/tiny".into())
    }

    pub fn s3() -> Self {
        Self::in_bucket(Bucket::private())
    }

    pub fn in_bucket(bucket: Bucket) -> Self {
        let model = format!("s3://{}/tiny", bucket.name);
        Self::new(Relay::to(bucket.port), Store::S3(bucket), model)
    }

    fn new(relay: Relay, store: Store, model: String) -> Self {
        Self { store, relay, model, volume: tempfile::tempdir().unwrap() }
    }

    pub fn publish(&self, model: &Path) {
        match &self.store {
            Store::Hub(hub) => _ = hub.publish(model),
            Store::S3(bucket) => bucket.upload(model, "tiny/"),
        }
    }

    /// A download with the operator's settings, and none of the developer's.
    pub fn download_from(&self, endpoint: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.env_clear().arg(&self.model).envs(KEYS);
        command.env("HF_ENDPOINT", endpoint).env("AWS_ENDPOINT_URL", endpoint);
        command.env("HF_HOME", self.volume.path()).env("XDG_CACHE_HOME", self.volume.path());
        command
    }

    pub fn download(&self) -> Command {
        self.download_from(&format!("http://127.0.0.1:{}", self.relay.port))
    }

    /// Starts `download`, and returns once it has been sent `bytes` and is held there.
    pub fn held_after(&self, bytes: usize, download: &mut Command) -> Running {
        let held = self.relay.with(|traffic| {
            traffic.hold_at = Some(traffic.sent + bytes);
            traffic.held
        });
        let process = download.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        eventually("the download is held", || self.relay.with(|traffic| traffic.held > held));
        Running(process)
    }

    /// Lets held connections go on, or end if their client has.
    pub fn release(&self) {
        self.relay.with(|traffic| traffic.hold_at = None);
        eventually("nothing is held", || self.relay.with(|traffic| traffic.held == 0));
    }

    /// The bytes that arrive while `work` runs.
    pub fn bytes_during(&self, work: impl FnOnce()) -> usize {
        let before = self.relay.with(|traffic| traffic.sent);
        work();
        self.relay.with(|traffic| traffic.sent) - before
    }

    pub fn unfinished_files(&self) -> Vec<PathBuf> {
        let paths = walk(self.volume.path()).into_iter();
        paths.filter(|path| path.to_str().unwrap().ends_with(".partial")).collect()
    }
}

/// Killed with SIGKILL when dropped.
pub struct Running(pub Child);

impl Running {
    /// The folder that a download has printed, and its log.
    #[track_caller]
    pub fn finish(mut self) -> (PathBuf, String) {
        let log = self.0.stderr.take().map(|log| std::io::read_to_string(log).unwrap());
        let folder = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{log:?}");
        (folder.trim().into(), log.unwrap_or_default())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The tiny model with bytes after its tensors, which differ with `seed` and never repeat.
pub fn large_model(seed: u8) -> TempDir {
    let model = copy_of_tiny_model();
    for (shard, padding) in SHARDS.into_iter().zip(PADDING) {
        let mut bytes = fs::read(model.path().join(shard)).unwrap();
        for block in 0..padding / 1024 {
            bytes.extend_from_slice(&[seed; 1016]);
            bytes.extend_from_slice(&(block as u64).to_le_bytes());
        }
        fs::write(model.path().join(shard), bytes).unwrap();
    }
    model
}

#[track_caller]
pub fn assert_same_files(copy: &Path, original: &Path) {
    assert_eq!(walk(copy).len(), walk(original).len(), "{:?}", walk(copy));
    for (name, path) in files_in(original) {
        let copied = fs::read(copy.join(name)).unwrap();
        assert!(copied == fs::read(&path).unwrap(), "{} differs", path.display());
    }
}

/// Checks that `download` fails with this kind of error, and names the cause.
#[track_caller]
pub fn says(download: &mut Command, kind: ErrorKind, cause: &str) {
    let output = download.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    let line = log.lines().last().unwrap();
    assert!(line.starts_with(&format!("{:?}: ", Some(kind))), "{log} is not {kind:?}");
    assert!(line.contains(cause), "{log} does not say {cause}");
}
