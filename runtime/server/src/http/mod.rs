//! HTTP/1 connections: how many there may be, how long they may take, and how they end.

mod connection;
mod connections;
mod listen;
mod socket;
mod upload;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Request, header};
use axum::response::Response;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::connection::{Busy, Connection};
pub use self::connections::Connections;
pub use self::listen::listen;
use self::socket::{Socket, hangup};
use self::upload::Upload;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// For a request's headers, and for what a client has not yet taken of its reply.
const BUFFER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How long the last replies get to reach their clients once the server closes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Server {
    /// Each request reaches it with its `Arc<Connection>` as an extension.
    pub router: Router,
    pub connections: Arc<Connections>,
    pub client_timeout: Duration,
    pub close: CancellationToken,
}

impl Server {
    /// Returns after `close`, once the replies that were under way have been sent or given up.
    pub async fn run(self, listener: TcpListener) {
        let server = Arc::new(self);
        let tasks = TaskTracker::new();
        while let Some(accepted) = server.close.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, peer)) => {
                    let connection = server.connections.open(peer.ip());
                    let server = Arc::clone(&server);
                    tasks.spawn(async move {
                        server.serve(stream, &connection).await;
                        server.connections.close(&connection);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
        drop(listener);
        tasks.close();
        tasks.wait().await;
    }

    async fn serve(&self, stream: TcpStream, connection: &Arc<Connection>) {
        _ = stream.set_nodelay(true);
        let mut socket = TimeoutWriter::new(Socket::new(&stream, connection, &self.connections));
        socket.set_timeout(Some(self.client_timeout));
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|request| self.respond(&router, request, connection));
        let mut settings = http1::Builder::new();
        // The wait for headers starts when the last reply ends, so it bounds idling too.
        settings.timer(TokioTimer::new()).header_read_timeout(self.client_timeout);
        settings.max_buf_size(BUFFER_BYTES);
        let mut exchange = pin!(settings.serve_connection(TokioIo::new(Box::pin(socket)), service));
        // A token of its own, since polling one takes its lock.
        let close = self.close.child_token();
        tokio::select! {
            _ = &mut exchange => return,
            () = hangup(&stream) => {}
            () = connection.disconnect.cancelled() => {}
            () = close.cancelled() => {
                exchange.as_mut().graceful_shutdown();
                _ = tokio::time::timeout(FLUSH_TIMEOUT, exchange).await;
                return;
            }
        }
        // A request that has just arrived is still read, so that it is counted.
        _ = exchange.now_or_never();
    }

    fn respond(
        &self,
        router: &TowerToHyperService<Router>,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> impl Future<Output = Result<Response, Infallible>> + use<> {
        connection.start_request();
        let id = request.headers().get(REQUEST_ID).cloned();
        let mut request = Upload::wrap(request, self.client_timeout);
        request.extensions_mut().insert(Arc::clone(connection));
        let mut handler = Box::pin(router.call(request));
        // hyper drops the future unpolled if the client has already left. The handler must have
        // started by then, or it could not count the request.
        let immediate = handler.as_mut().now_or_never();
        let connection = Arc::clone(connection);
        let connections = Arc::clone(&self.connections);
        async move {
            let mut response = match immediate {
                Some(response) => response?,
                None => handler.await?,
            };
            let headers = response.headers_mut();
            if let Some(id) = id {
                headers.insert(REQUEST_ID, id);
            }
            if connections.is_draining() || connection.is_over_limit() {
                headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
                connection.set_told_to_close();
            }
            Ok(response)
        }
    }
}
