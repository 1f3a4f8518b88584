//! Takes in a request that needs the model: within limits of size, time and memory.

use std::sync::Arc;
use std::thread;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::App;
use crate::engine::SMALL_BYTES;
use crate::error::ApiError;
use crate::http::{Busy, Connection};
use crate::model::Model;

pub const MAX_BODY_BYTES: usize = 16 << 20;
/// How much of bodies a lane parses and tokenizes at once, since that takes far more memory than
/// they do. A larger body has its lane to itself.
const LANE_BYTES: usize = 256 << 10;
/// Each body in a lane has a thread. Those of the lane for schemas may keep a core busy for seconds.
const LANE_THREADS: [usize; 3] = [16, 4, 16];

/// Plain small bodies have a lane of their own, and so wait neither for a huge one nor for a schema
/// to be compiled.
pub struct Lanes([Arc<Semaphore>; 3]);

impl Lanes {
    pub fn new() -> Self {
        Self([(); 3].map(|()| Arc::new(Semaphore::new(LANE_BYTES))))
    }

    async fn turn(&self, body: &[u8]) -> Result<OwnedSemaphorePermit, ApiError> {
        let lane = Self::lane_of(body);
        let share = body.len().clamp(LANE_BYTES / LANE_THREADS[lane], LANE_BYTES);
        Arc::clone(&self.0[lane]).acquire_many_owned(share as u32).await.map_err(ApiError::internal)
    }

    /// The body is not parsed yet, so a schema is told by the name of its field.
    fn lane_of(body: &[u8]) -> usize {
        if body.len() > SMALL_BYTES {
            return 2;
        }
        let text = String::from_utf8_lossy(body);
        usize::from(text.contains("\"json_schema\"") || text.contains("\"parameters\""))
    }
}

/// A drain waits for it. It lives until the reply's end is handed to the connection.
pub struct InFlight {
    // First, so that the connection counts as just used before the request stops counting.
    _connection: Busy,
    _request: TaskTrackerToken,
}

/// A body whose turn it is.
pub struct Intake {
    app: Arc<App>,
    model: Arc<Model>,
    body: Vec<u8>,
    queued_bytes: OwnedSemaphorePermit,
    turn: OwnedSemaphorePermit,
}

impl Intake {
    pub async fn of(app: Arc<App>, http: Request) -> Result<(Self, InFlight), ApiError> {
        let in_flight = app.requests.token();
        let (mut head, body) = http.into_parts();
        app.key.check(&head.headers)?;
        if head.method != Method::POST {
            return Err(ApiError::wrong_method(&head.method, &head.uri));
        }
        let connection = head.extensions.remove::<Arc<Connection>>();
        let connection = connection.ok_or_else(|| ApiError::internal("there is no connection"))?;
        let model =
            Arc::clone(if connection.predates_drain { app.loaded()? } else { app.ready()? });

        let reading = tokio::time::timeout(app.client_timeout, read(&app, body));
        let (body, queued_bytes) = reading.await.map_err(|_| {
            let seconds = app.client_timeout.as_secs();
            let message =
                format_args!("the body has not arrived in {seconds} s (--client-timeout)");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        let in_flight = InFlight { _connection: connection.busy(), _request: in_flight };
        let turn = app.lanes.turn(&body).await?;
        Ok((Self { app, model, body, queued_bytes, turn }, in_flight))
    }

    /// Runs `work` on the body, off the threads that serve connections. It goes on even if the
    /// client leaves.
    pub async fn process<T: Send + 'static>(
        self,
        work: impl FnOnce(&App, &Arc<Model>, &[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (sender, result) = oneshot::channel();
        let work = move || {
            let Self { app, model, body, queued_bytes, turn: _turn } = self;
            // From here the lane bounds it, and its prompts will need the room.
            drop(queued_bytes);
            _ = sender.send(work(&app, &model, &body));
        };
        // Not a pool's thread: the tokenizer keeps up to 80 MB of words for as long as one lives.
        thread::Builder::new().name("intake".to_owned()).spawn(work).map_err(ApiError::internal)?;
        result.await.map_err(|_| ApiError::internal("the request could not be processed"))?
    }
}

/// Room in the queue is taken as the bytes come, so a declared length reserves none.
async fn read(app: &App, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
    let refuse_past_limit = |length: u64| {
        let message = format_args!("the body is larger than {MAX_BODY_BYTES} bytes");
        let fits = length <= MAX_BODY_BYTES as u64;
        if fits { Ok(()) } else { Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)) }
    };
    refuse_past_limit(body.size_hint().lower())?;
    let (mut bytes, mut held) = (Vec::new(), app.queue.hold_bytes(0)?);
    let mut pieces = body.into_data_stream();
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(ApiError::broken_off)?;
        refuse_past_limit((bytes.len() + piece.len()) as u64)?;
        bytes.extend_from_slice(&piece);
        held.merge(app.queue.hold_bytes(piece.len().min(bytes.len().saturating_sub(SMALL_BYTES)))?);
    }
    Ok((bytes, held))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_plain_body_waits_neither_for_schemas_nor_for_a_large_one() {
        let lanes = Lanes::new();
        let (schema, large) =
            (br#"{"response_format": {"type": "json_schema"}}"#, [b' '; LANE_BYTES]);
        let fill = |body| Vec::from_iter(std::iter::from_fn(|| lanes.turn(body).now_or_never()));
        let held = [fill(schema), fill(&large), fill(br#"{"prompt": "a \"json_schema\" b"}"#)];
        assert_eq!(held.map(|turns| turns.len()), [4, 1, 16]);
    }
}
