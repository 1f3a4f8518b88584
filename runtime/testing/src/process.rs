//! Running other processes, and waiting for them.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs a command that must succeed and print the path of a folder.
#[track_caller]
pub fn printed_folder(command: &mut Command) -> PathBuf {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// `command` in a mount namespace of its own, after the shell commands in `mounts`.
pub fn with_mounts(mounts: &str, command: &Command) -> Command {
    let script = format!("{mounts}; exec \"$@\"");
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-ec", &script, "sh"]);
    unshare.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    unshare.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    unshare.arg(command.get_program()).args(command.get_args());
    unshare
}
