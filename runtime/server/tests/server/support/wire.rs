//! HTTP by hand, for tests of headers and of connections themselves.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

const READ_TIMEOUT: Duration = Duration::from_secs(100);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub trait Wire {
    /// `line` is the method and the path, and each of the `headers` ends with CRLF.
    fn send(&mut self, line: &str, headers: &str, body: &str);

    /// Sends the head of a POST with a body of `length` bytes, and none of these.
    fn announce(&mut self, path: &str, headers: &str, length: usize);

    fn read_through(&mut self, end: &str) -> String;

    /// Reads the status and the headers, and none of the body.
    fn answer_head(&mut self) -> Answer;

    /// Reads the body that follows `head`.
    fn answer_body(&mut self, head: Answer) -> Answer;

    fn answer(&mut self) -> Answer {
        let head = self.answer_head();
        self.answer_body(head)
    }

    fn exchange(&mut self, line: &str, headers: &str, body: &str) -> Answer {
        self.send(line, headers, body);
        self.answer()
    }

    /// Reads until the server closes it, and says whether it did.
    fn is_closed(&mut self) -> bool;
}

fn head(line: &str, headers: &str, length: usize) -> String {
    format!("{line} HTTP/1.1\r\nhost: test\r\ncontent-length: {length}\r\n{headers}\r\n")
}

fn read_exactly(connection: &mut TcpStream, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    connection.read_exact(&mut bytes).unwrap();
    bytes
}

impl Wire for TcpStream {
    fn send(&mut self, line: &str, headers: &str, body: &str) {
        self.write_all((head(line, headers, body.len()) + body).as_bytes()).unwrap();
    }

    fn announce(&mut self, path: &str, headers: &str, length: usize) {
        self.write_all(head(&format!("POST {path}"), headers, length).as_bytes()).unwrap();
    }

    fn read_through(&mut self, end: &str) -> String {
        self.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        let mut bytes = Vec::new();
        while !bytes.ends_with(end.as_bytes()) {
            bytes.extend(read_exactly(self, 1));
        }
        String::from_utf8(bytes).unwrap()
    }

    fn answer_head(&mut self) -> Answer {
        let head = self.read_through("\r\n\r\n");
        Answer { status: head[9..12].parse().unwrap(), head, body: String::new() }
    }

    fn answer_body(&mut self, Answer { status, head, .. }: Answer) -> Answer {
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = read_exactly(self, length.map_or(0, |length| length.parse().unwrap()));
        while head.contains("transfer-encoding: chunked") {
            let length = usize::from_str_radix(self.read_through("\r\n").trim(), 16).unwrap();
            body.extend(&read_exactly(self, length + 2)[..length]);
            if length == 0 {
                break;
            }
        }
        Answer { status, head, body: String::from_utf8(body).unwrap() }
    }

    fn is_closed(&mut self) -> bool {
        self.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        let end = self.read_to_end(&mut Vec::new());
        end.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionReset)
    }
}
