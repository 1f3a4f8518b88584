//! What is known of one open connection: whether it waits for its client, and what waits for it.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// A client that has been silent for less than this may be in the middle of an exchange.
pub(super) const GRACE: Duration = Duration::from_secs(2);

type Callback = Box<dyn FnOnce() + Send>;

pub struct Connection {
    pub(super) id: u64,
    pub peer: IpAddr,
    /// Its client cannot know of a drain until a reply says so, and that reply is its last.
    pub predates_drain: bool,
    /// Cancelling it closes the connection.
    pub(super) disconnect: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` while it is [`Busy`].
    idle_since: Option<Instant>,
    /// When it last stopped being [`Busy`].
    replied: Option<Instant>,
    blocked_write: Option<BlockedWrite>,
    fails_blocked_writes: bool,
    on_written: Option<Callback>,
    is_over_limit: bool,
    is_told_to_close: bool,
}

/// A write that waits for the client to read.
struct BlockedWrite {
    since: Instant,
    waker: Waker,
}

impl Connection {
    pub(super) fn new(id: u64, peer: IpAddr, predates_drain: bool) -> Self {
        let state = State { idle_since: Some(Instant::now()), ..State::default() };
        Self {
            id,
            peer,
            predates_drain,
            disconnect: CancellationToken::new(),
            state: Mutex::new(state),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn busy(self: Arc<Self>) -> Busy {
        self.state().idle_since = None;
        Busy(self)
    }

    /// Such a connection is about to be closed. It has time for a probe or a scrape, and no more.
    pub fn is_over_limit(&self) -> bool {
        self.state().is_over_limit
    }

    /// For the rest of this reply, a write that has to wait for the client closes the connection.
    pub fn stop_waiting_for_client(&self) {
        let mut state = self.state();
        state.fails_blocked_writes = true;
        if let Some(write) = &state.blocked_write {
            write.waker.wake_by_ref();
        }
    }

    /// Call this just before hyper gets the last bytes of a reply. `callback` runs once the socket
    /// has taken them, and is dropped if the connection closes first.
    pub fn on_written(&self, callback: impl FnOnce() + Send + 'static) {
        // Bound to a name, so that an earlier callback is dropped after the lock is released.
        let _earlier = self.state().on_written.replace(Box::new(callback));
    }

    pub(super) fn is_writing_last_bytes(&self) -> bool {
        self.state().on_written.is_some()
    }

    pub(super) fn take_on_written(&self) -> Option<Callback> {
        self.state().on_written.take()
    }

    pub(super) fn start_request(&self) {
        let mut state = self.state();
        state.idle_since = Some(Instant::now());
        state.fails_blocked_writes = false;
    }

    /// Notes that the socket is full, and returns whether the write may wait.
    pub(super) fn block_write(&self, waker: &Waker) -> bool {
        let mut state = self.state();
        let since = state.blocked_write.as_ref().map_or_else(Instant::now, |write| write.since);
        state.blocked_write = Some(BlockedWrite { since, waker: waker.clone() });
        !state.fails_blocked_writes
    }

    pub(super) fn unblock_write(&self) {
        self.state().blocked_write = None;
    }

    /// Since when it has waited for its client to send a request, or to read any more of a reply.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        let state = self.state();
        let blocked_since = state.blocked_write.as_ref().map(|write| write.since);
        state.idle_since.or(blocked_since.filter(|since| since.elapsed() >= GRACE))
    }

    pub(super) fn set_over_limit(&self) {
        self.state().is_over_limit = true;
    }

    pub(super) fn set_told_to_close(&self) {
        self.state().is_told_to_close = true;
    }

    /// A client that has just had a reply may be sending its next request.
    pub(super) fn expects_a_request(&self) -> bool {
        let state = self.state();
        state.replied.is_some_and(|at| at.elapsed() < GRACE) && !state.is_told_to_close
    }
}

/// Lives from the end of a request's body to the end of its reply.
pub struct Busy(Arc<Connection>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.idle_since = Some(Instant::now());
        state.replied = state.idle_since;
    }
}
