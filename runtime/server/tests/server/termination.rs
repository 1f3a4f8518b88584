//! `--termination-log`.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::thread;

use serde_json::json;

use crate::support::{
    COMPLETIONS, Emulator, Server, Wire, copy_of_tiny_model, edit_json, eventually, failure,
    inferrum, mixture_of_experts, small_model, testdata,
};

fn serve(model: &Path, flags: &[&str]) -> Command {
    let mut command = inferrum();
    command.arg("serve").arg(model).arg("--port=0").args(flags);
    command
}

#[track_caller]
fn leaves(command: &mut Command, reason: &str) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let printed = failure(command.env("INFERRUM_TERMINATION_LOG", log.path()));
    assert_eq!(fs::read_to_string(&log).unwrap(), printed.replacen("error", reason, 1) + "\n");
}

#[test]
fn a_failure_to_start_leaves_its_reason_and_its_message() {
    let (tiny, experts) = (testdata("tiny-llama"), mixture_of_experts());
    let (empty, foreign, cut) =
        (tempfile::tempdir().unwrap(), copy_of_tiny_model(), copy_of_tiny_model());
    edit_json(
        &foreign.path().join("config.json"),
        json!({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}),
    );
    fs::write(cut.path().join("model-00001-of-00002.safetensors"), "cut").unwrap();
    for (mut command, reason) in [
        (serve(Path::new("/no/such/folder"), &[]), "ModelNotFound"),
        (serve(empty.path(), &[]), "ModelNotFound"),
        (serve(foreign.path(), &[]), "UnsupportedModel"),
        (serve(cut.path(), &[]), "UnsupportedModel"),
        (serve(&tiny, &["--kv-cache-memory-bytes=1000TiB"]), "OutOfMemory"),
        (serve(&tiny, &["--kv-cache-memory-bytes=4Ki", "--max-model-len=17"]), "OutOfMemory"),
        (serve(&tiny, &["--max-model-len=1000000"]), "InvalidArguments"),
        (serve(experts.path(), &["--attention-dp=8"]), "InvalidArguments"),
    ] {
        leaves(&mut command, reason);
    }

    let log = tempfile::NamedTempFile::new().unwrap();
    let mut mistyped = serve(&tiny, &["--no-such-flag"]);
    let output = mistyped.env("INFERRUM_TERMINATION_LOG", log.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    let wanted = "InvalidArguments: unexpected argument '--no-such-flag' found\n";
    assert_eq!(fs::read_to_string(&log).unwrap(), wanted);

    let unwritable = failure(&mut serve(empty.path(), &["--termination-log=/no/such/file"]));
    assert_eq!(unwritable, failure(&mut serve(empty.path(), &[])));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_failure_to_start_on_a_gpu_leaves_its_reason_and_its_message() {
    let (gpu, model) = (Emulator::new(), small_model());
    leaves(&mut gpu.serve(&testdata("tiny-llama")), "UnsupportedModel");
    let huge_cache = ["--kv-cache-memory-bytes=1000TiB", "--max-num-batched-tokens=8"];
    leaves(gpu.serve(model.path()).args(huge_cache), "OutOfMemory");
    leaves(&mut gpu.set("DEVICES", "0").serve(model.path()), "DeviceUnavailable");
}

#[test]
fn a_hubs_refusal_is_told_apart_from_its_being_down() {
    for (answer, reason) in [
        ("404 Not Found\r\nx-error-code: RepoNotFound", "ModelNotFound"),
        ("403 Forbidden\r\nx-error-code: GatedRepo", "ModelAccessDenied"),
        ("503 Service Unavailable", "DownloadFailed"),
    ] {
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        let home = tempfile::tempdir().unwrap();
        let (log, mut command) = (home.path().join("log"), serve(Path::new("org/model"), &[]));
        command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
        command
            .env("HF_HOME", home.path())
            .env("NO_PROXY", "127.0.0.1")
            .env_remove("HF_HUB_OFFLINE");
        thread::spawn(move || {
            for mut client in hub.incoming().flatten() {
                client.read_through("\r\n\r\n");
                _ = write!(
                    client,
                    "HTTP/1.1 {answer}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
                );
            }
        });
        let output = command.env("INFERRUM_TERMINATION_LOG", &log).output().unwrap();
        assert!(fs::read_to_string(log).unwrap().starts_with(reason), "{output:?}");
    }
}

#[test]
fn a_clean_exit_leaves_nothing() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut server = Server::tiny(&[&format!("--termination-log={}", log.path().display())]);
    server.terminate();
    assert!(server.exit_status().success() && fs::read(&log).unwrap().is_empty());
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_device_that_fails_while_serving_leaves_its_reason() {
    let (emulator, model) = (Emulator::new(), small_model());
    let log = tempfile::NamedTempFile::new().unwrap();
    let flags =
        ["--max-num-batched-tokens=8", &format!("--termination-log={}", log.path().display())];
    let mut server = emulator.start(model.path(), &flags);
    emulator.break_with("error");
    assert_eq!(server.post(COMPLETIONS, &Server::endless()).0, 500);
    eventually("it is known to be broken", || server.get("/livez").0 == 503);
    server.terminate();
    assert_eq!(server.exit_status().code(), Some(1));
    assert!(fs::read_to_string(&log).unwrap().starts_with("EngineFailed: the engine failed: "));
}
