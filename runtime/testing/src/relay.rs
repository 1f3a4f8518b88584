//! The network between a client and a server: it counts, holds, cuts, damages or refuses connections.
//! It is an HTTP proxy too, which sends every request to that one server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

/// More than any lookups and small files together.
const SMALL: usize = 1 << 16;

#[derive(Default)]
pub struct Traffic {
    pub is_down: bool,
    /// Once `sent` has reached it, connections that have carried `SMALL` bytes are held.
    pub hold_at: Option<usize>,
    /// A connection is cut when it has carried so many bytes.
    pub cut_after: Option<usize>,
    /// The byte of each connection's answer that is changed.
    pub flip_at: Option<usize>,
    /// Bytes of answers.
    pub sent: usize,
    /// Connections that are being held.
    pub held: usize,
    /// The head of each connection's first request.
    pub heads: Vec<String>,
}

#[derive(Clone)]
pub struct Relay {
    pub port: u16,
    shared: Arc<(Mutex<Traffic>, Condvar)>,
}

impl Relay {
    pub fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let accepting = relay.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let relay = accepting.clone();
                thread::spawn(move || {
                    _ = relay.carry(&client, server);
                    _ = client.shutdown(Shutdown::Both);
                });
            }
        });
        relay
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut Traffic) -> T) -> T {
        let result = change(&mut self.shared.0.lock().unwrap());
        self.shared.1.notify_all();
        result
    }

    fn carry(&self, mut client: &TcpStream, server: u16) -> io::Result<()> {
        let (mut requests, mut head) = (BufReader::new(client.try_clone()?), String::new());
        while requests.read_line(&mut head)? > "\r\n".len() {}
        if head.is_empty() {
            // The client has used a connection that became free while this one was opened.
            return Ok(());
        }
        self.with(|traffic| traffic.heads.push(head.clone()));
        let mut server = TcpStream::connect(("127.0.0.1", server))?;
        if head.starts_with("CONNECT ") {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        } else {
            server.write_all(head.as_bytes())?;
        }
        let mut upstream = server.try_clone()?;
        thread::spawn(move || {
            _ = io::copy(&mut requests, &mut upstream);
            upstream.shutdown(Shutdown::Both)
        });
        let (mut buffer, mut carried) = (vec![0; 1 << 16], 0);
        loop {
            let count = server.read(&mut buffer)?;
            if count == 0 || !self.admit(carried, count) {
                return Ok(());
            }
            let flip_at = self.with(|traffic| traffic.flip_at?.checked_sub(carried));
            flip_at.filter(|&at| at < count).into_iter().for_each(|at| buffer[at] ^= 1);
            client.write_all(&buffer[..count])?;
            carried += count;
        }
    }

    fn admit(&self, carried: usize, count: usize) -> bool {
        let mut traffic = self.shared.0.lock().unwrap();
        traffic.held += 1;
        let is_held = |traffic: &mut Traffic| {
            carried >= SMALL && traffic.hold_at.is_some_and(|at| traffic.sent >= at)
        };
        let mut traffic = self.shared.1.wait_while(traffic, is_held).unwrap();
        traffic.held -= 1;
        let is_admitted = !traffic.is_down && traffic.cut_after.is_none_or(|most| carried < most);
        traffic.sent += if is_admitted { count } else { 0 };
        is_admitted
    }
}
