//! The open connections: which one makes room for another, and which ones a drain waits for.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use super::connection::{Connection, GRACE};

/// Files that the process may need beyond the limit on connections.
const SPARE_FILES: usize = 256;
/// Connections that may be open beyond the limit, so that probes and scrapes always get in.
const MAX_OVER_LIMIT: usize = 128;

pub struct Connections {
    open: Mutex<Open>,
    limit: usize,
    is_draining: AtomicBool,
    /// Held for reading from the last write of a reply until its request has been counted.
    last_writes: RwLock<()>,
}

#[derive(Default)]
struct Open {
    within_limit: HashMap<u64, Arc<Connection>>,
    over_limit: BTreeMap<u64, Arc<Connection>>,
    next_id: u64,
}

impl Connections {
    /// Raises the limit on open files as far as `limit` needs, or else lowers `limit`.
    pub fn new(limit: usize) -> Self {
        let files = rlimit::increase_nofile_limit((limit + SPARE_FILES) as u64);
        let files = files.map_or(usize::MAX, |files| files as usize);
        let limit = limit.min(files.saturating_sub(SPARE_FILES).max(files / 2));
        Self {
            open: Mutex::default(),
            limit,
            is_draining: false.into(),
            last_writes: RwLock::new(()),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// At the limit, the connection that has waited the longest for its client gives up its place.
    /// If all of them wait for the model, the new one is over the limit.
    pub(super) fn open(&self, peer: IpAddr) -> Arc<Connection> {
        let mut open = self.lock();
        let connection = Arc::new(Connection::new(open.next_id, peer, !self.is_draining()));
        open.next_id += 1;
        if open.within_limit.len() >= self.limit {
            open.evict_longest_waiting();
        }
        if open.within_limit.len() < self.limit {
            open.within_limit.insert(connection.id, Arc::clone(&connection));
        } else {
            open.keep_over_limit(Arc::clone(&connection));
        }
        connection
    }

    pub(super) fn close(&self, connection: &Connection) {
        drop(connection.take_on_written());
        connection.disconnect.cancel();
        let mut open = self.lock();
        open.within_limit.remove(&connection.id);
        open.over_limit.remove(&connection.id);
    }

    pub fn start_draining(&self) {
        self.is_draining.store(true, SeqCst);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    /// Whether a client that does not know of the drain may be about to send a request.
    pub fn expect_a_request(&self) -> bool {
        self.lock().within_limit.values().any(|connection| connection.expects_a_request())
    }

    pub(super) fn start_last_write(&self) -> RwLockReadGuard<'_, ()> {
        self.last_writes.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns once every reply that a client may have received whole has been counted. It waits
    /// only for writes that are under way, and those never block.
    pub fn wait_for_last_writes(&self) {
        drop(self.last_writes.write());
    }
}

impl Open {
    fn evict_longest_waiting(&mut self) {
        let waiting =
            self.within_limit.values().filter_map(|one| Some((one.waiting_since()?, one.id)));
        let Some((since, id)) = waiting.min() else { return };
        let Some(connection) = self.within_limit.remove(&id) else { return };
        if since.elapsed() < GRACE {
            // It may be a probe that has only just connected.
            self.keep_over_limit(connection);
        } else {
            connection.disconnect.cancel();
        }
    }

    /// The connection is closed after [`GRACE`], or earlier if too many follow it.
    fn keep_over_limit(&mut self, connection: Arc<Connection>) {
        if self.over_limit.len() >= MAX_OVER_LIMIT
            && let Some((_, oldest)) = self.over_limit.pop_first()
        {
            oldest.disconnect.cancel();
        }
        connection.set_over_limit();
        let disconnect = connection.disconnect.clone();
        tokio::spawn(async move {
            disconnect.run_until_cancelled(tokio::time::sleep(GRACE)).await;
            disconnect.cancel();
        });
        self.over_limit.insert(connection.id, connection);
    }
}
