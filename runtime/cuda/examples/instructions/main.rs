//! Counts the instructions of the kernels' inner loops, in the machine code that the real NVRTC
//! makes for an H100. It needs no GPU. The exit status is non-zero if a loop is over its limit or
//! cannot be found, or if a loop that multiplies has no row in `ROWS`.

mod loops;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use inferrum_cuda::compile;
use inferrum_model::Config;

use crate::loops::Loop;
use crate::support::{Nvrtc, gpt_oss_120b, llama_3_1_8b, qwen3_30b_a3b, wheel};

const ARCHITECTURE: i32 = 90;

struct Row {
    name: &'static str,
    kernel: &'static str,
    /// The `mma` instructions of one turn, by which the loop is known. None if a model lacks it.
    mma: fn(&Config) -> Option<usize>,
    /// On all the loop's instructions.
    limit: Option<usize>,
}

const ROWS: [Row; 6] = [
    Row { name: "Wide", kernel: "attention", mma: |it| Some(it.head_dim), limit: Some(600) },
    Row { name: "Narrow", kernel: "attention", mma: |it| Some(it.head_dim / 4), limit: None },
    Row { name: "Large", kernel: "gate_up_many", mma: of_experts::<64>, limit: Some(200) },
    Row { name: "Large", kernel: "down_many", mma: of_experts::<64>, limit: Some(200) },
    Row { name: "Small", kernel: "gate_up_few", mma: of_experts::<16>, limit: None },
    Row { name: "Small", kernel: "down_few", mma: of_experts::<16>, limit: None },
];

fn of_experts<const MMA: usize>(config: &Config) -> Option<usize> {
    config.has_experts().then_some(MMA)
}

fn disassemble(cubin: &[u8]) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, cubin)?;
    let mut nvdisasm = Command::new(wheel("nvdisasm")?.join("nvidia/cu13/bin/nvdisasm"));
    let output = nvdisasm.arg("--print-code").arg(file.path()).output();
    let output = output.context("cannot run nvdisasm")?;
    ensure!(output.status.success(), "nvdisasm: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Prints a model's lines of the table, and returns what is wrong with them.
fn count(model: &str, config: &Config, rows: &[Row]) -> Result<Vec<String>> {
    let listing = disassemble(&compile(config, ARCHITECTURE)?.cubin)?;
    let (mut kernels, mut faults) = (loops::of_kernels(&listing)?, Vec::new());
    for &Row { name, kernel, mma, limit } in rows {
        let Some(mma) = mma(config) else { continue };
        let loops = kernels.entry(kernel).or_default();
        let found: Vec<_> = loops.extract_if(.., |found| found.mma == mma).collect();
        if found.is_empty() {
            faults.push(format!("{model}: {kernel} has no inner loop of {mma} mma"));
        }
        for Loop { instructions, shortest_turn, .. } in found {
            let most = limit.map(|limit| limit.to_string()).unwrap_or_default();
            println!(
                "| {model} | {kernel} | {name} | {mma} | {instructions} | {shortest_turn} | {most} |"
            );
            if limit.is_some_and(|limit| instructions > limit) {
                faults.push(format!("{model}: {kernel} has a loop of {instructions}, over {most}"));
            }
        }
    }
    for (kernel, unlisted) in kernels.iter().filter(|(_, loops)| !loops.is_empty()) {
        faults.push(format!("{model}: the table has no row for {unlisted:?} in {kernel}"));
    }
    Ok(faults)
}

fn count_all() -> Result<()> {
    println!("| Model | Kernel | Tile | mma | Instructions | Shortest turn | Limit |");
    println!("|---|---|---|--:|--:|--:|--:|");
    let mut faults = Vec::new();
    let no_limits = ROWS.map(|row| Row { limit: None, ..row });
    for (model, config, rows) in [
        ("Qwen3-30B-A3B", qwen3_30b_a3b(None), &ROWS),
        ("gpt-oss-120b", gpt_oss_120b(), &ROWS),
        ("Llama-3.1-8B", llama_3_1_8b(), &ROWS),
        // For comparison: a window makes the mask longer, and heads of 128 the rest of the loop.
        ("Qwen3-30B-A3B with a window", qwen3_30b_a3b(Some(4096)), &no_limits),
    ] {
        faults.extend(count(model, &config, rows).context(model)?);
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn main() -> Result<()> {
    if Nvrtc::is_rerun() {
        return count_all();
    }
    let mut failed = Vec::new();
    for nvrtc in [Nvrtc::CUDA_12, Nvrtc::CUDA_13] {
        println!("\nNVRTC {}, sm_{ARCHITECTURE}\n", nvrtc.version);
        if !nvrtc.rerun()?.status()?.success() {
            failed.push(nvrtc.version);
        }
    }
    ensure!(failed.is_empty(), "the count failed with NVRTC {}", failed.join(" and "));
    Ok(())
}
