//! The real NVRTC, of CUDA 12 and of 13, compiles every kernel without a warning or a spill.

use std::env;
use std::path::Path;
use std::process::Command;

use inferrum_cuda::compile;
use inferrum_model::Config;
use serde_json::{Value, json};

/// Set in the process that has an NVRTC on its library path.
const ARCHITECTURES: &str = "NVRTC_TEST_ARCHITECTURES";

/// Both head sizes, a group that is no power of two, the widest rows, and every feature.
fn shapes() -> [Config; 5] {
    let shape = |(sizes, mut config): ([usize; 5], Value)| {
        let names = [
            "num_attention_heads",
            "num_key_value_heads",
            "hidden_size",
            "intermediate_size",
            "vocab_size",
        ];
        names.into_iter().zip(sizes).for_each(|(name, size)| config[name] = size.into());
        config["num_hidden_layers"] = 2.into();
        Config::parse(config.as_object().unwrap()).unwrap()
    };
    let llama = || json!({"model_type": "llama"});
    let qwen = json!({"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 128, "use_sliding_window": true});
    [
        // Llama-3.1-8B and 405B, SmolLM2-135M, Qwen3-30B-A3B with a window, and gpt-oss-120b.
        ([32, 8, 4096, 14_336, 128_256], llama()),
        ([128, 8, 16_384, 53_248, 128_256], llama()),
        ([9, 3, 576, 1536, 49_152], llama()),
        ([32, 4, 2048, 6144, 151_936], qwen),
        ([64, 8, 2880, 2880, 201_088], json!({"model_type": "gpt_oss", "num_experts": 128})),
    ]
    .map(shape)
}

/// The loader reads its path only at start, so the test runs itself again with the wheel on it.
fn compile_all(test: &str, wheel: &str, libraries: &str, architectures: &str) {
    if let Ok(architectures) = env::var(ARCHITECTURES) {
        for architecture in architectures.split(',') {
            for config in shapes() {
                let compiled = compile(&config, architecture.parse().unwrap()).unwrap();
                let (log, kernels) = (compiled.log, if config.has_experts() { 15 } else { 8 });
                let clean =
                    log.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
                assert!(clean.count() == kernels && !log.contains("warning"), "{config:?}\n{log}");
                assert_eq!(log.matches("Compiling entry function").count(), kernels, "{log}");
                assert!(compiled.cubin.starts_with(b"\x7fELF"));
            }
        }
        return;
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/wheel.sh");
    let output = Command::new(script).arg(wheel).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let folder = Path::new(str::from_utf8(&output.stdout).unwrap().trim()).join(libraries);
    let mut again = Command::new(env::current_exe().unwrap());
    again
        .args([test, "--exact", "--ignored"])
        .env("LD_LIBRARY_PATH", folder)
        .env(ARCHITECTURES, architectures);
    let output = String::from_utf8(again.output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
}

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn cuda_12() {
    compile_all("cuda_12", "nvrtc", "nvidia/cuda_nvrtc/lib", "80,89,90,100");
}

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn cuda_13() {
    compile_all("cuda_13", "nvrtc-13", "nvidia/cu13/lib", "80,89,90,100");
}
