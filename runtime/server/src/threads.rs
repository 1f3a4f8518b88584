//! The threads beside those that serve connections. Their tasks take the engine's locks, which
//! those must not: a scrape or a probe would wait behind them.

use tokio::runtime::{Builder, Handle, Runtime};

const MAX_WORKERS: usize = 4;

#[derive(Clone)]
pub struct Threads {
    /// Runs each choice's [`Generation`](crate::generation::Generation).
    pub replies: Handle,
    /// Moves KV blocks between pods, so that no token waits behind a copy.
    pub transfers: Handle,
}

impl Threads {
    /// They run until the runtimes are shut down.
    pub fn start() -> std::io::Result<(Self, [Runtime; 2])> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let named = |name| {
            let mut builder = Builder::new_multi_thread();
            builder.thread_name(name).worker_threads(cores.min(MAX_WORKERS));
            builder
        };
        let replies = named("replies").build()?;
        let transfers = named("transfers").enable_all().build()?;
        let threads =
            Self { replies: replies.handle().clone(), transfers: transfers.handle().clone() };
        Ok((threads, [replies, transfers]))
    }
}
