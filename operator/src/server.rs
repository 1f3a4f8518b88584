//! The operator's own probes and metrics.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::names::METRICS_PATH;
use crate::telemetry::Telemetry;

/// `[::]` takes IPv4 too, and IPv4 alone where the kernel has no IPv6.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    }
}

pub async fn serve(
    listener: TcpListener,
    readiness: watch::Receiver<Result<(), String>>,
    telemetry: Arc<Telemetry>,
) -> io::Result<()> {
    let ready = async move || match &*readiness.borrow() {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    };
    let metrics = async move || match telemetry.render() {
        Ok(text) => {
            Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
        }
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    // The probes share the controller's thread, so an answer shows that it is not stuck.
    let routes = Router::new()
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(METRICS_PATH, get(metrics));
    axum::serve(listener, routes).await
}
