//! A reply as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::in_flight::InFlight;
use super::start::Started;
use crate::budget::{Charge, Resource, Work};
use crate::deltas::{Deltas, Unread};
use crate::error::ApiError;
use crate::metrics::Record;
use crate::protocols::{Protocol, Reply};

/// Events that are ready together go out in one frame, until it has this size.
const FRAME_BYTES: usize = 16 << 10;
const USUAL_EVENT_BYTES: usize = 512;

pub struct EventStream {
    protocol: &'static dyn Protocol,
    deltas: Deltas,
    /// The charge for the prompts that the reply repeats.
    _prompts: Charge,
    record: Arc<Record>,
    in_flight: InFlight,
}

/// hyper drops it once the socket has taken all of it.
struct Frame {
    events: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.events
    }
}

/// What a stream that has not ended needs for its next frame.
type Unfinished = (Box<EventStream>, Box<Reply>);

impl EventStream {
    pub fn respond(
        protocol: &'static dyn Protocol,
        started: Started,
        record: Arc<Record>,
        in_flight: InFlight,
    ) -> Response {
        let Started { deltas, reply, collected } = started;
        let stream = Self { protocol, deltas, _prompts: collected, record, in_flight };
        let frames =
            stream::unfold(Some((Box::new(stream), Box::new(reply))), async |unfinished| {
                let (stream, reply) = unfinished?;
                let (frame, unfinished) = stream.next_frame(reply).await;
                Some((Ok::<_, Infallible>(frame), unfinished))
            });
        let headers = [
            (header::CONTENT_TYPE, "text/event-stream"),
            (header::CACHE_CONTROL, "no-cache"),
            // Or nginx would hold the events back.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(frames)).into_response()
    }

    async fn next_frame(mut self: Box<Self>, reply: Box<Reply>) -> (Bytes, Option<Unfinished>) {
        let mut events = Vec::with_capacity(USUAL_EVENT_BYTES);
        let reply = match self.write_ready_events(reply, &mut events).await {
            Ok(reply) => reply,
            Err(error) => return (self.fail(events, &error), None),
        };
        let frame = match self.in_flight.account.charge(Resource::UnreadBytes, events.len()) {
            Ok(charge) => Bytes::from_owner(Frame { events, _charge: charge }),
            Err(cause) => return (self.fail(Vec::new(), &cause.into()), None),
        };
        if let Some(reply) = reply {
            return (frame, Some((self, reply)));
        }
        let Self { record, in_flight, .. } = *self;
        in_flight.finish(move || record.set_delivered());
        (frame, None)
    }

    /// Waits for at least one event. Returns the reply unless it has ended.
    async fn write_ready_events(
        &mut self,
        mut reply: Box<Reply>,
        events: &mut Vec<u8>,
    ) -> Result<Option<Box<Reply>>, ApiError> {
        while let Some(Unread { delta, mut charge }) = self.deltas.next().await? {
            if reply.repeats_prompt(&delta) {
                let bytes = reply.min_json_bytes(&delta);
                let mut earlier = std::mem::take(events);
                let encode = move || {
                    charge.add(bytes)?;
                    reply.write_delta(&delta, &mut earlier);
                    Ok((earlier, reply))
                };
                (*events, reply) = self.in_flight.run(Work::Build { bytes }, encode).await?;
            } else {
                reply.write_delta(&delta, events);
            }
            if events.len() >= FRAME_BYTES || !self.deltas.is_ready() {
                return Ok(Some(reply));
            }
        }
        reply.write_end(events);
        Ok(None)
    }

    /// Returns the last frame.
    fn fail(self, mut events: Vec<u8>, error: &ApiError) -> Bytes {
        self.protocol.write_failure(error, &mut events);
        let Self { record, in_flight, .. } = self;
        let outcome = error.outcome();
        // The other choices end now, whenever the client reads this.
        in_flight.account.close();
        in_flight.finish(move || record.end(outcome));
        events.into()
    }
}
