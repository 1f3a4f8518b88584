//! Notices a device that hangs. A thread that is stuck in a driver cannot be woken, so it is left.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Error, anyhow};
use inferrum_cuda::ask_nccl;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub struct Watchdog {
    timeout: Duration,
    /// When the work in progress began.
    since: Mutex<Option<Instant>>,
}

impl Watchdog {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, since: Mutex::new(None) }
    }

    fn since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.since.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn guard<R>(&self, work: impl FnOnce() -> R) -> R {
        *self.since() = Some(Instant::now());
        let result = work();
        *self.since() = None;
        result
    }

    /// Returns once guarded work has overrun, with what NCCL knows of the cause.
    pub async fn hang(&self) -> Error {
        loop {
            let waited = self.since().map_or(Duration::ZERO, |since| since.elapsed());
            if waited >= self.timeout {
                let nccl = spawn_blocking(ask_nccl).await.ok().flatten();
                let nccl = nccl.map(|answer| format!("; {answer}")).unwrap_or_default();
                let timeout = self.timeout;
                return anyhow!("a step has not ended after {timeout:?} (--step-timeout){nccl}");
            }
            sleep(self.timeout - waited).await;
        }
    }
}
