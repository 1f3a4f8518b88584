//! The socket that hyper reads and writes. It tells the [`Connection`] when a write has to wait for
//! the client, and when the last byte of a reply has been written.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::connection::Connection;
use super::connections::Connections;

/// It borrows the stream, so that [`hangup`] can watch it too.
pub struct Socket<'a> {
    stream: &'a TcpStream,
    connection: &'a Connection,
    connections: &'a Connections,
    is_blocked: bool,
}

/// Returns when the client has closed its end, even if some of what it sent is still unread.
/// hyper notices that only if no byte follows the request.
pub async fn hangup(stream: &TcpStream) {
    // Every interest in reading includes the end of the stream. The stream is not registered for
    // priority data, so the end is all that this one can be woken by.
    _ = stream.ready(Interest::PRIORITY).await;
}

impl<'a> Socket<'a> {
    pub fn new(
        stream: &'a TcpStream,
        connection: &'a Connection,
        connections: &'a Connections,
    ) -> Self {
        Self { stream, connection, connections, is_blocked: false }
    }

    /// hyper passes all that it has buffered to each write.
    fn try_write(&self, buffers: &[IoSlice]) -> io::Result<usize> {
        if !self.connection.is_writing_last_bytes() {
            return self.stream.try_write_vectored(buffers);
        }
        let _scrapes_wait = self.connections.start_last_write();
        let written = self.stream.try_write_vectored(buffers)?;
        if written == buffers.iter().map(|buffer| buffer.len()).sum::<usize>()
            && let Some(callback) = self.connection.take_on_written()
        {
            callback();
        }
        Ok(written)
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(context))?;
            match self.stream.try_read_buf(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(drop)),
            }
        }
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffers: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.try_write(buffers) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => {
                    if std::mem::take(&mut self.is_blocked) {
                        self.connection.unblock_write();
                    }
                    return Poll::Ready(result);
                }
            }
            if self.stream.poll_write_ready(context)?.is_pending() {
                self.is_blocked = true;
                let may_wait = self.connection.block_write(context.waker());
                return if may_wait {
                    Poll::Pending
                } else {
                    Poll::Ready(Err(ErrorKind::TimedOut.into()))
                };
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(self.stream).shutdown(Shutdown::Write))
    }
}
