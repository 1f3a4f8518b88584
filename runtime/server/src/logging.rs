//! The log on standard error. Nothing ever waits long for it to be read.

use std::io::{self, IsTerminal, Write, stderr, stdout};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::cli::LogFormat;
use crate::fatal::Fatal;
use crate::redaction::Redactor;

/// Past this many, lines are dropped: a log that nobody reads must not stop the engine or a scrape.
const MAX_UNWRITTEN_LINES: usize = 16_384;
/// How long the exit waits for the last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Log {
    format: LogFormat,
    /// Dropping it writes what is left.
    writer: WorkerGuard,
}

impl Log {
    pub fn start(format: LogFormat, redactor: Redactor) -> Self {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_UNWRITTEN_LINES);
        let sanitized =
            Sanitized { out: stderr(), redactor: redactor.without_numbers_and_booleans() };
        let (lines, writer) = builder.thread_name("log").finish(sanitized);
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "inferrum=info".into());
        // That crate traces the text that it is given, and no level may log a prompt.
        let filter = "tokenizers=off".parse().into_iter().fold(filter, EnvFilter::add_directive);
        let subscriber =
            tracing_subscriber::fmt().with_env_filter(filter).with_writer(lines).with_target(false);
        match format {
            LogFormat::Text => subscriber.with_ansi(stderr().is_terminal()).init(),
            LogFormat::Json => subscriber.json().flatten_event(true).init(),
        }
        Self { format, writer }
    }

    /// Writes what is left, then the error that ends the process, and flushes standard output.
    pub fn finish(self, failure: Option<&Fatal>) {
        let last_line = match (failure, self.format) {
            (Some(fatal), LogFormat::Text) => format!("error: {fatal}\n"),
            (Some(fatal), LogFormat::Json) => {
                tracing::error!("{fatal}");
                String::new()
            }
            (None, _) => String::new(),
        };
        // On a thread that can be left behind, since each of these blocks on a full pipe.
        let (done, finished) = mpsc::channel();
        let flush = move || {
            drop(self.writer);
            _ = stderr().write_all(last_line.as_bytes());
            _ = stdout().flush();
            _ = done.send(());
        };
        _ = thread::Builder::new().name("log".to_owned()).spawn(flush);
        _ = finished.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Takes secrets out of an event, and escapes its line breaks, so that no text from a peer can forge
/// another. Each write is one whole event.
struct Sanitized<W> {
    out: W,
    redactor: Redactor,
}

impl<W: Write> Write for Sanitized<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event));
        let text = self.redactor.redact(text.into_owned());
        let line = text.replace('\n', "\\n").replace('\r', "\\r") + "\n";
        self.out.write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
