//! The one handler behind /v1/completions and /v1/chat/completions.

use std::convert::Infallible;
use std::iter::zip;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::intake::{InFlight, Intake};
use super::{App, aside, client_id, frontend};
use crate::deltas::Deltas;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::http::REQUEST_ID;
use crate::metrics::Record;
use crate::model::{Frontend, Model};
use crate::protocols::{self, Parsed, Protocol, Reply};
use crate::request::{self, Built, PendingGrammar};
use crate::route::Route;

const RANK_HEADER: &str = "X-data-parallel-rank";

pub async fn generate(route: Route, State(app): State<Arc<App>>, http: Request) -> Response {
    let record = Record::open(route, client_id(&http), Arc::clone(&app.metrics));
    let id = [(REQUEST_ID, record.id.clone())];
    let allow = (http.method() != Method::POST).then_some([(header::ALLOW, "POST")]);
    let response = answer(route, app, http, record).await;
    (id, allow, response.map_err(|error| protocols::of(route).refuse(error))).into_response()
}

async fn answer(
    route: Route,
    app: Arc<App>,
    http: Request,
    mut record: Record,
) -> Result<Response, ApiError> {
    let rank = http.headers().get(RANK_HEADER).cloned();
    let (intake, in_flight) =
        Intake::of(app, http).await.inspect_err(|error| record.ending = error.ending)?;
    let starting =
        intake.process(move |app, model, body| start(route, app, model, body, rank, record));
    let (deltas, reply) = starting.await?;
    if reply.is_streamed() {
        return Ok(event_stream(protocols::of(route), deltas, reply, in_flight));
    }
    let whole = deltas.whole().await?;
    let json = aside(move || reply.whole(&whole)).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Validates the request and hands it to the engine.
fn start(
    route: Route,
    app: &App,
    model: &Arc<Model>,
    body: &[u8],
    rank: Option<HeaderValue>,
    mut record: Record,
) -> Result<(Deltas, Reply), ApiError> {
    let Frontend { processor, pool } =
        frontend(model).inspect_err(|error| record.ending = error.ending)?;
    let accept = || {
        let rank = rank.map(|value| parse_rank(&value, model.engine.num_ranks())).transpose()?;
        let body = protocols::Body::parse(body, &app.name, processor.max_len)?;
        let Parsed { request, encoder } = protocols::of(route).parse(body)?;
        let (tokenized, grammar) = request::tokenize(request, processor)?;
        let grammar = grammar.map(PendingGrammar::compile).transpose()?;
        app.metrics.requests.tokenizations.inc_by(tokenized.num_texts as u64);
        let built = request::build(tokenized, grammar, processor);
        let places = app.queue.enter(&built.choices)?;
        Ok((rank, built, encoder, places))
    };
    let (rank, Built { choices, reader, response }, encoder, places) =
        accept().inspect_err(|error: &ApiError| record.ending = error.ending)?;
    let reply = Reply::new(encoder, &record.id, &app.name, &processor.tokenizer, response);

    let prompts: Vec<_> = choices.iter().map(|choice| choice.prompt.len()).collect();
    let (sender, deltas) = app.backlog.channel(&choices);
    let records = record.queued(Instant::now(), &prompts);
    for (index, ((mut request, place), record)) in zip(choices, places).zip(records).enumerate() {
        request.kv_transfer = pool.as_ref().map(|pool| pool.kv_transfer);
        let ticket = model.engine.submit(request, place, rank);
        let generation = Generation::new(index, ticket, record, reader.clone(), pool.clone());
        app.threads.replies.spawn(generation.run(sender.clone()));
    }
    Ok((deltas, reply))
}

fn parse_rank(value: &HeaderValue, ranks: usize) -> Result<usize, ApiError> {
    let rank = value.to_str().ok().and_then(|text| text.parse().ok());
    rank.filter(|&rank| rank < ranks).ok_or_else(|| {
        ApiError::invalid(
            RANK_HEADER,
            format_args!("must be from 0 to {}, not {value:?}", ranks - 1),
        )
    })
}

/// Server-sent events. A drain waits until the last one has been handed to the connection.
fn event_stream(protocol: &'static dyn Protocol, deltas: Deltas, reply: Reply, in_flight: InFlight) -> Response {
    let events = stream::unfold(Some((deltas, reply, in_flight)), move |state| async move {
        let (mut deltas, mut reply, in_flight) = state?;
        let mut last = Vec::new();
        match deltas.next().await {
            Ok(Some(delta)) => {
                let is_long = reply.repeats_prompt(&delta);
                let encode = move || {
                    let mut event = Vec::new();
                    reply.write_delta(&delta, &mut event);
                    (event, reply)
                };
                let (event, reply) = if is_long { aside(encode).await.ok()? } else { encode() };
                return Some((Ok::<_, Infallible>(event), Some((deltas, reply, in_flight))));
            }
            Ok(None) => reply.write_end(&mut last),
            Err(failure) => protocol.write_failure(&failure.into(), &mut last),
        }
        Some((Ok(last), None))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // Or nginx would hold the events back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(events)).into_response()
}
