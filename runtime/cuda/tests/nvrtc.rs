//! The real NVRTC, of CUDA 12 and of 13, compiles every kernel without a warning or a spill.

mod support;

use inferrum_cuda::compile;
use inferrum_model::Config;
use serde_json::json;
use support::{Nvrtc, gpt_oss_120b, llama_3_1_8b, qwen3_30b_a3b, shape};

const ARCHITECTURES: [i32; 6] = [80, 86, 89, 90, 100, 120];
const NO_SPILL: &str = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";

/// Both head sizes, a group that is no power of two, the widest rows, and every feature.
fn shapes() -> [(&'static str, Config); 5] {
    let llama = |sizes| shape(sizes, json!({"model_type": "llama"}));
    [
        ("Llama-3.1-8B", llama_3_1_8b()),
        ("Llama-3.1-405B", llama([128, 8, 16_384, 53_248, 128_256])),
        ("SmolLM2-135M", llama([9, 3, 576, 1536, 49_152])),
        ("Qwen3-30B-A3B with a window", qwen3_30b_a3b(Some(4096))),
        ("gpt-oss-120b", gpt_oss_120b()),
    ]
}

/// The codes from C7500 to C7599 say that the assembler had to mend or slow down the code, as by
/// adding a wait that was missing. It reports them only as information.
fn is_complaint(line: &str) -> bool {
    line.contains("warning")
        || line.contains("(C75")
        || (line.contains("bytes stack frame") && !line.contains(NO_SPILL))
}

fn compile_all(test: &str, nvrtc: &Nvrtc) {
    if !Nvrtc::is_rerun() {
        let output = nvrtc.rerun().unwrap().args([test, "--exact", "--ignored"]).output().unwrap();
        let output = String::from_utf8(output.stdout).unwrap();
        return assert!(output.contains("ok. 1 passed"), "{output}");
    }
    for architecture in ARCHITECTURES {
        for (name, config) in shapes() {
            let compiled = compile(&config, architecture).unwrap();
            let (log, kernels) = (compiled.log, if config.has_experts() { 15 } else { 8 });
            let case = format!("{name} for sm_{architecture}:\n{log}");
            assert!(!log.lines().any(is_complaint), "{case}");
            assert_eq!(log.matches("Compiling entry function").count(), kernels, "{case}");
            assert_eq!(log.matches(NO_SPILL).count(), kernels, "{case}");
            assert!(compiled.cubin.starts_with(b"\x7fELF"));
        }
    }
}

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn cuda_12() {
    compile_all("cuda_12", &Nvrtc::CUDA_12);
}

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn cuda_13() {
    compile_all("cuda_13", &Nvrtc::CUDA_13);
}
