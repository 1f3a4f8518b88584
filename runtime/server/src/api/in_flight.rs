//! A request that needs the model, from the end of its body until its reply has been written.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::response::Response;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::budget::{Account, Resource, Share, Work};
use crate::error::ApiError;
use crate::http::{Busy, Connection};

/// A drain waits for it. Dropping it closes the account, which ends all work for the request.
pub struct InFlight {
    pub account: Account,
    pub share: Share,
    connection: Arc<Connection>,
    // Dropped first, so that the drain sees a connection that has just been used, if no request.
    _busy: Busy,
    _request: TaskTrackerToken,
}

impl InFlight {
    pub fn new(
        account: Account,
        share: Share,
        connection: Arc<Connection>,
        request: TaskTrackerToken,
    ) -> Self {
        let busy = Arc::clone(&connection).busy();
        Self { account, share, connection, _busy: busy, _request: request }
    }

    /// Runs one stage of the request on a worker.
    pub async fn run<T: Send + 'static>(
        &self,
        work: Work,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let output = self.account.unless_evicted(self.share.run(work, job)).await?;
        output.map_err(ApiError::internal)?
    }

    /// Runs the last stage, which makes a whole response of at least `min_bytes`. That is charged
    /// until the socket has taken it, and `on_written` is called then.
    pub async fn respond(
        self,
        work: Work,
        min_bytes: usize,
        job: impl FnOnce() -> Result<Response, ApiError> + Send + 'static,
        on_written: impl FnOnce() + Send + 'static,
    ) -> Result<Response, ApiError> {
        let account = self.account.clone();
        let charged_job = move || {
            let mut charge = account.charge(Resource::UnreadBytes, min_bytes)?;
            let response = job()?;
            charge.resize(response.size_hint().lower() as usize)?;
            Ok((response, charge))
        };
        let (response, charge) = self.run(work, charged_job).await?;
        self.finish(move || {
            drop(charge);
            on_written();
        });
        Ok(response)
    }

    /// Call this just before hyper gets the last bytes of the reply. The request stays in flight
    /// until the socket has taken them, and `on_written` is called then.
    pub fn finish(self, on_written: impl FnOnce() + Send + 'static) {
        Arc::clone(&self.connection).on_written(move || {
            on_written();
            drop(self);
        });
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.account.close();
    }
}
