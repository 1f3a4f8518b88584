//! The handlers of /tokenize and /detokenize.

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::Shared;
use super::intake::{self, Intake};
use crate::error::ApiError;
use crate::model::TextProcessor;
use crate::protocols::Body;
use crate::protocols::tokenize::{DetokenizeRequest, TokenizeRequest};

pub async fn tokenize(app: Shared, http: Request) -> Result<Response, ApiError> {
    answer(app, http, |body, processor| TokenizeRequest::parse(body)?.answer(processor)).await
}

pub async fn detokenize(app: Shared, http: Request) -> Result<Response, ApiError> {
    answer(app, http, |body, processor| DetokenizeRequest::parse(body)?.answer(processor)).await
}

async fn answer<T: Serialize + 'static>(
    State(app): Shared,
    http: Request,
    convert: fn(Body, &TextProcessor) -> Result<T, ApiError>,
) -> Result<Response, ApiError> {
    let Intake { model, body, in_flight } = Intake::receive(&app, http).await?;
    let work = body.work();
    let job = move || {
        let intake::Body { bytes, charge: _charge } = body;
        let processor = &super::frontend(&model)?.processor;
        let reply = convert(Body::parse(&bytes, &app.name, processor.max_len)?, processor)?;
        Ok(Json(reply).into_response())
    };
    in_flight.respond(work, 0, job, || ()).await
}
