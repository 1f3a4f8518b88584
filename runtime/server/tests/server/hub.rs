//! Serving a model from the hub. The downloads themselves are tested in `inferrum-fetch`.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    COMPLETIONS, Hub, Server, copy_of_tiny_model, edit_json, inferrum, printed_folder, testdata,
    with_mounts,
};

struct User {
    hub: Hub,
    commit: String,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        let hub = Hub::start();
        let commit = hub.publish(&testdata("tiny-llama"));
        Self { hub, commit, home: tempfile::tempdir().unwrap() }
    }

    fn inferrum(&self, args: [&str; 2]) -> Command {
        let mut command = inferrum();
        command.env_clear().env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.hub.port));
        command.env("HF_HOME", self.home.path()).env("INFERRUM_DEVICE", "cpu").args(args);
        command
    }
}

/// Checks that a download fails, names the cause, and leaves `reason` for the operator.
#[track_caller]
fn says(download: &mut Command, reason: &str, cause: &str) {
    let message = tempfile::NamedTempFile::new().unwrap();
    let output = download.env("INFERRUM_TERMINATION_LOG", message.path()).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    let line = log.lines().last().unwrap();
    assert!(line.starts_with("error: ") && line.contains(cause), "{log} does not say {cause}");
    let message = fs::read_to_string(message).unwrap();
    assert!(message.starts_with(&format!("{reason}: ")), "{message} is not {reason}");
}

#[test]
fn a_model_is_served_at_its_commit_and_from_the_cache_once_the_hub_is_gone() {
    let user = User::new();
    let revision = format!("revision=\"{}\"", user.commit);
    let serves = |command: &mut Command| {
        let server = Server::spawn(command);
        server.wait_until_ready();
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": "Hi"})).0, 200);
        assert_eq!(server.metric("inferrum_model_info", &[&revision]), 1.0);
    };
    let serve = || user.inferrum(["serve", "hf://org/tiny@refs/pr/1"]);
    serves(&mut serve());
    serves(serve().env("HF_ENDPOINT", "http://127.0.0.1:1"));

    let snapshot = user.home.path().join("hub/models--org--tiny/snapshots").join(&user.commit);
    assert_eq!(printed_folder(&mut user.inferrum(["download", "org/tiny"])), snapshot);
}

#[test]
fn probes_and_metrics_answer_during_a_download() {
    let user = User::new();
    let mut server = Server::spawn(&mut user.inferrum(["serve", "org/silent"]));
    assert_eq!(["/health", "/livez"].map(|path| server.get(path).0), [503, 200]);
    assert_eq!(server.post(COMPLETIONS, &json!({"prompt": "Hi"})).0, 503);
    assert_eq!(server.metric("vllm:generation_tokens_total", &[]), 0.0);
    server.terminate();
    assert!(server.exit_status().success());
}

#[test]
fn each_kind_of_failed_download_has_its_reason() {
    let user = User::new();
    let download = |model| user.inferrum(["download", model]);
    says(&mut download("org/tiny@v2"), "ModelNotFound", "no such revision");
    says(&mut download("org/gated"), "ModelAccessDenied", "it is gated");
    says(
        download("org/tiny").env("HF_HOME", "/dev/null"),
        "ModelAccessDenied",
        "cannot use the cache",
    );
    says(download("org/tiny").env("HF_ENDPOINT", "hub"), "InvalidArguments", "HF_ENDPOINT");
    says(&mut download("org/blocked"), "DownloadFailed", "13 bytes arrived");

    let foreign = copy_of_tiny_model();
    edit_json(
        &foreign.path().join("config.json"),
        json!({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}),
    );
    user.hub.publish(foreign.path());
    says(&mut download("org/tiny"), "UnsupportedModel", "GPT2LMHeadModel is not supported");
}

#[test]
fn a_model_that_cannot_run_here_is_refused_before_its_weights_are_fetched() {
    let user = User::new();
    let huge = json!({"hidden_size": 1 << 20, "intermediate_size": 1 << 22});
    let small_cache = ["--kv-cache-memory-bytes=4Ki", "--max-model-len=17"];
    for (changes, flags, reason, advice) in [
        (huge, &[][..], "OutOfMemory", "raise it to"),
        (json!({}), &small_cache, "OutOfMemory", "(--kv-cache-memory-bytes 8192)"),
        (json!({}), &["--max-model-len=40000"], "InvalidArguments", "the model's is 32768"),
        (json!({"head_dim": 8}), &[], "UnsupportedModel", "only multiples of 16"),
    ] {
        let model = copy_of_tiny_model();
        edit_json(&model.path().join("config.json"), changes);
        user.hub.publish(model.path());
        says(user.inferrum(["serve", "org/tiny"]).arg("--port=0").args(flags), reason, advice);
        let fetched = user.hub.take_fetched();
        assert!(fetched.iter().all(|name| name.ends_with("config.json")), "{fetched:?}");
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn a_full_disk_has_its_reason() {
    let user = User::new();
    let mounts = format!("mount -t tmpfs -o size=8k tmpfs {}", user.home.path().display());
    let mut download = with_mounts(&mounts, &user.inferrum(["download", "org/tiny"]));
    says(&mut download, "DiskFull", "the disk is full");
}

#[test]
fn dummy_weights_are_not_downloaded_and_leave_the_cached_model_in_use() {
    let user = User::new();
    let serve_dummy = || {
        let server = Server::spawn(user.inferrum(["serve", "org/tiny"]).arg("--load-format=dummy"));
        server.wait_until_ready();
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": "Hi"})).0, 200);
    };
    serve_dummy();
    let fetched = user.hub.take_fetched();
    assert!(fetched.iter().all(|name| !name.contains("safetensors")), "{fetched:?}");

    let download = || user.inferrum(["download", "org/tiny"]);
    let whole = printed_folder(&mut download());
    assert_ne!(user.hub.publish(&testdata("families/qwen3")), user.commit);
    serve_dummy();
    assert_eq!(printed_folder(download().env("HF_HUB_OFFLINE", "1")), whole);
}

#[test]
fn a_revision_in_a_variable_wins_over_a_branch_that_has_moved() {
    let user = User::new();
    let newer = user.hub.publish(&testdata("tiny-llama"));
    for (pinned, served) in [(None, &newer), (Some(&user.commit), &user.commit)] {
        let mut serve = user.inferrum(["serve", "hf://org/tiny@main"]);
        let server = Server::spawn(serve.envs(pinned.map(|commit| ("INFERRUM_REVISION", commit))));
        server.wait_until_ready();
        assert_eq!(server.metric("inferrum_model_info", &[served]), 1.0);
    }
    let mut local = user.inferrum(["serve", testdata("tiny-llama").to_str().unwrap()]);
    says(local.arg("--revision=main"), "InvalidArguments", "only a model from the hub");
}
