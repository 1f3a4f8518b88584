//! Takes in a request that needs the model: within limits of size, time and memory.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use futures_util::StreamExt;

use super::app::App;
use super::in_flight::InFlight;
use crate::budget::{Account, Charge, MAX_BODY_BYTES, Resource, Work};
use crate::error::ApiError;
use crate::http::Connection;
use crate::model::Model;

/// A request whose body has arrived.
pub struct Intake {
    pub model: Arc<Model>,
    pub body: Body,
    pub in_flight: InFlight,
}

pub struct Body {
    pub bytes: Vec<u8>,
    /// It also stands for what is made of the body, until that is charged itself.
    pub charge: Charge,
}

impl Body {
    pub fn work(&self) -> Work {
        Work::Tokenize { bytes: self.bytes.len() }
    }
}

impl Intake {
    /// The caller has checked the key.
    pub async fn receive(app: &App, http: Request) -> Result<Self, ApiError> {
        let request = app.requests.token();
        let (mut head, body) = http.into_parts();
        if head.method != Method::POST {
            return Err(ApiError::wrong_method(&head.method, &head.uri));
        }
        let connection = head.extensions.remove::<Arc<Connection>>();
        let connection = connection.ok_or_else(|| ApiError::internal("there is no connection"))?;
        let model = if connection.predates_drain { app.loaded()? } else { app.ready()? };

        let evicted = Arc::clone(&connection);
        let account = app.budgets.open(move || evicted.stop_waiting_for_client());
        let reading = tokio::time::timeout(app.client_timeout, read(&account, body));
        let body = account.unless_evicted(reading).await?.map_err(|_| {
            let seconds = app.client_timeout.as_secs();
            let message =
                format_args!("the body has not arrived in {seconds} s (--client-timeout)");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        let in_flight =
            InFlight::new(account, app.workers.share(), Arc::clone(&connection), request);
        // Checked only now, since a connection can lose its place for as long as it is not busy.
        if connection.is_over_limit() {
            let message = "all connections are in use (--max-connections)";
            return Err(ApiError::unavailable("max_connections", message));
        }
        Ok(Self { model: Arc::clone(model), body, in_flight })
    }
}

/// The body is charged as its bytes come, so a declared length reserves nothing.
async fn read(account: &Account, body: axum::body::Body) -> Result<Body, ApiError> {
    let refuse_past_limit = |length: u64| {
        let message = format_args!("the body is larger than {MAX_BODY_BYTES} bytes");
        let fits = length <= MAX_BODY_BYTES as u64;
        if fits { Ok(()) } else { Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)) }
    };
    refuse_past_limit(body.size_hint().lower())?;
    let mut bytes = Vec::new();
    let mut charge = account.charge(Resource::QueuedBytes, 0)?;
    let mut pieces = body.into_data_stream();
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(ApiError::broken_off)?;
        refuse_past_limit((bytes.len() + piece.len()) as u64)?;
        charge.add(piece.len())?;
        bytes.extend_from_slice(&piece);
    }
    Ok(Body { bytes, charge })
}
