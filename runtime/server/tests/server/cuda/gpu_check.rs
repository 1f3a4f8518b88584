//! `inferrum gpu-check`. Its checks are every kernel against a scalar oracle at awkward sizes,
//! replay against eager, whole models against the CPU, and padding full of NaN.

use serde_json::{Value, json};

use crate::support::{Emulator, small_model};

fn report(emulator: &Emulator, flags: &[&str]) -> (Value, bool) {
    let output = emulator.inferrum().args(["gpu-check", "--json"]).args(flags).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (report, output.status.success())
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn every_check_passes_and_a_model_is_timed_against_the_ceilings() {
    let model = small_model();
    let emulator = Emulator::new().set("MEMORY", "400000000");
    let (report, passed) = report(&emulator, &["--model", model.path().to_str().unwrap()]);
    assert!(passed, "{report:#}");
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(checks.len(), 50);
    assert!(checks.iter().all(|check| check["failure"].is_null()));

    let timings = report["timings"].as_array().unwrap();
    let workloads: Vec<_> = timings.iter().map(|timing| &timing["workload"]).collect();
    assert_eq!(
        workloads,
        [
            "decode, batch 1",
            "decode, batch 32",
            "decode, batch 256",
            "decode, 32768 tokens",
            "prefill, 2048 tokens"
        ]
    );
    for (timing, tokens) in timings.iter().zip([1.0, 32.0, 256.0, 1.0, 2048.0]) {
        let figure = |name: &str| timing[name].as_f64().unwrap();
        assert!((figure("tokens_per_second") * figure("step_seconds") - tokens).abs() < 1e-6);
        assert!(figure("share_of_bandwidth") > 0.0 && figure("share_of_matrix_rate") > 0.0);
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn they_pass_in_reverse_and_over_three_gpus_and_a_model_that_does_not_fit_is_left_out() {
    let emulator = Emulator::new()
        .set("REVERSE", "1")
        .set("DEVICES", "3")
        .set("MEMORY", "900000000")
        .set("MULTIPROCESSORS", "132");
    let output = emulator.inferrum().arg("gpu-check").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.matches(" ok\n").count() == 51, "{text}");
    assert!(
        text.contains("GB/s") && text.contains("Llama-3.1-8B is not timed: it does not fit"),
        "{text}"
    );
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_wrong_kernel_fails_the_command_and_is_not_timed() {
    let emulator = Emulator::new().set("PATCH_FROM", "zeros != 0").set("PATCH_TO", "false");
    let (report, passed) = report(&emulator, &[]);
    assert_eq!((passed, &report["error"]), (false, &json!("4 of 50 checks failed")));
    assert!(report["ceilings"].is_null());
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn without_a_gpu_the_report_says_so() {
    let (report, passed) = report(&Emulator::new().set("DEVICES", "0"), &[]);
    assert_eq!((passed, &report["error"]), (false, &json!("the NVIDIA driver finds no GPU")));
}
