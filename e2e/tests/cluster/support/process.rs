//! Commands, run from the repository's root.

use std::io::Write;
use std::process::{Child, ChildStdout, Command, Stdio};

fn command(words: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(words).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    command
}

/// Returns the standard output, or on failure the standard error.
pub fn try_run(words: &[&str], input: &str) -> Result<String, String> {
    let mut child = command(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
pub fn run(words: &[&str]) -> String {
    match try_run(words, "") {
        Ok(output) => output,
        Err(error) => panic!("{words:?} failed: {error}"),
    }
}

/// A process that is killed when this is dropped.
pub struct Background(Child);

impl Background {
    /// Its standard error goes to `NAME.log` among the cluster's logs.
    pub fn start(name: &str, words: &[&str]) -> Self {
        let log = std::fs::File::create(super::state_dir().join(format!("log/{name}.log")));
        Self(command(words).stderr(log.unwrap()).spawn().unwrap())
    }

    /// Also returns its standard output.
    pub fn piped(words: &[&str]) -> (Self, ChildStdout) {
        let mut child = command(words).stdout(Stdio::piped()).spawn().unwrap();
        let output = child.stdout.take().unwrap();
        (Self(child), output)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
