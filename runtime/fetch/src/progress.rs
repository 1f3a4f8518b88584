//! Shows a download: as a bar on a terminal, and elsewhere as lines in the log.

use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;
use tracing::info;

const LAYOUT: &str = "{wide_bar} {bytes:>10} / {total_bytes:10} {bytes_per_sec:>12}";
const INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    total_bytes: u64,
}

impl Progress {
    pub fn new(total_bytes: u64) -> Self {
        let style = ProgressStyle::with_template(LAYOUT).expect("the layout is valid");
        let bar = ProgressBar::new(total_bytes).with_style(style);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), total_bytes }
    }

    pub fn start_piece(&self) -> PieceProgress<'_> {
        PieceProgress { bar: &self.bar, bytes: 0 }
    }

    /// Keeps the bar out of the way of a line in the log.
    pub fn suspend(&self, log: impl FnOnce()) {
        self.bar.suspend(log);
    }

    pub async fn show<T>(&self, download: impl Future<Output = T>) -> T {
        let mut download = std::pin::pin!(download);
        let total_bytes = self.total_bytes;
        let mut before = 0;
        loop {
            tokio::select! {
                result = &mut download => return result,
                () = sleep(INTERVAL), if self.bar.is_hidden() => {}
            }
            let downloaded_bytes = self.bar.position();
            let speed = HumanBytes(downloaded_bytes.saturating_sub(before) / INTERVAL.as_secs());
            let done = HumanBytes(downloaded_bytes);
            let total = HumanBytes(total_bytes);
            info!(downloaded_bytes, total_bytes, "downloaded {done} of {total}, at {speed}/s");
            before = downloaded_bytes;
        }
    }
}

/// What one piece adds to the progress. It is taken back when dropped, unless it is kept.
pub struct PieceProgress<'a> {
    bar: &'a ProgressBar,
    bytes: u64,
}

impl PieceProgress<'_> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set(&mut self, bytes: u64) {
        match bytes.checked_sub(self.bytes) {
            Some(more) => self.bar.inc(more),
            None => self.bar.dec(self.bytes - bytes),
        }
        self.bytes = bytes;
    }

    pub fn keep(mut self) {
        self.bytes = 0;
    }
}

impl Drop for PieceProgress<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}
