//! Brings a model's ranks up together.
//!
//! A collective's kernel waits for all ranks, and allocating memory or loading a kernel can wait for
//! every GPU of the process. One rank in each is a deadlock. So start-up has four phases, and all
//! ranks finish one before any begins the next:
//!
//! 1. everything that allocates or loads, without a collective;
//! 2. each collective once, so that NCCL makes its connections;
//! 3. capture, during which nothing runs;
//! 4. a replay of each graph with collectives, so that no request is the first to try one.

use std::collections::BTreeMap;
use std::iter::repeat_with;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use inferrum_model::{Company, Config, Misfit, Rank, Weights, in_parallel};

use crate::check::{self, Probe};
use crate::device::{CudaDevice, Options};
use crate::driver::{Comm, Gpu, Stream, Version, ask_nccl};
use crate::experts::MAX_RANKS;
use crate::panics::catch_panic;
use crate::program::{Cubin, Program, check_shape};

/// NVRTC recurses deeply, and expects the stack of a main thread.
const COMPILER_STACK_BYTES: usize = 16 << 20;
/// For each phase. GPUs that cannot reach each other hang, and report nothing.
const MEETING_TIMEOUT: Duration = Duration::from_secs(600);
/// It can miscompile the very instruction that attention and the experts are made of.
const UNSOUND_NVRTC: Version = Version(12, 8);

impl CudaDevice {
    /// One device for each GPU: it loads the model, checks its kernels against the CPU, sizes the
    /// cache and captures the graphs. If the model has experts, every one of the devices must be
    /// given every step, each by its own thread.
    pub fn load_ranks(
        gpus: &[Gpu],
        config: &Config,
        weights: &Weights,
        options: &Options,
    ) -> Result<Vec<Self>> {
        check_shape(config).map_err(|error| Misfit::Shape(error.to_string()))?;
        let first = gpus.first().context("there is no GPU to load the model on")?.info();
        for other in gpus.iter().map(Gpu::info) {
            ensure!(
                other.architecture() == first.architecture(),
                "{} and {} need different kernels, and cannot be ranks of one model",
                first.name,
                other.name
            );
        }
        if let Some(fault) = first.known_miscompiles()
            && first.nvrtc.version == UNSOUND_NVRTC
        {
            tracing::warn!("{fault}: use 12.9.1 or later, or run `inferrum gpu-check`");
        }
        let cubin = OnceLock::new();
        thread::scope(|scope| {
            let obtain = || Cubin::obtain(first, config, options.kernel_cache.as_deref());
            // The ranks wait for the cell, so it must be filled whatever happens.
            let cell = &cubin;
            let compile = move || cell.get_or_init(|| catch_panic(obtain));
            let compiler = thread::Builder::new().name("nvrtc".to_owned());
            compiler.stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile)?;
            start(gpus, config, weights, options, |stream, rank| {
                let cubin = cubin.wait().as_ref().map_err(|error| anyhow!("{error:#}"))?;
                let program = Arc::new(Program::load(stream.gpu(), config, cubin)?);
                check::at_start(stream, &program, config, rank)?;
                Ok(program)
            })
        })
    }
}

/// A rank asks for its `program` only when its weights are loaded, so it can be compiled meanwhile.
pub(crate) fn start(
    gpus: &[Gpu],
    config: &Config,
    weights: &Weights,
    options: &Options,
    program: impl Fn(&Arc<Stream>, Rank) -> Result<Arc<Program>> + Sync,
) -> Result<Vec<CudaDevice>> {
    let ranks = config.ranks(gpus.len())?;
    ensure!(gpus.len() <= MAX_RANKS, "at most {MAX_RANKS} GPUs can be ranks of one model");
    let has_collectives = ranks[0].count > 1;
    let comms = if has_collectives {
        together(vec![gpus.to_vec()], |gpus| Comm::connect(gpus))?.remove(0).1
    } else {
        Vec::new()
    };
    let comms = comms.into_iter().map(Some).chain(repeat_with(|| None));

    let loaded = in_parallel(gpus.iter().zip(ranks).zip(comms), |((gpu, rank), comm)| {
        catch_panic(|| {
            let probe = comm.as_ref().map(|_| Probe::new(gpu, rank)).transpose()?;
            let program = |stream: &_| program(stream, rank);
            Ok((CudaDevice::load(gpu, config, weights, options, rank, comm, program)?, probe))
        })
    })?;

    let connected = together(loaded, |(device, probe)| {
        let Some(probe) = probe else { return Ok(()) };
        probe.check(&device.kernels)?;
        device.rehearse(Company::Together)
    })?;

    // The probes are freed only now, when no rank is in a collective.
    let devices: Vec<_> = connected.into_iter().map(|((device, _), ())| device).collect();
    if options.enforce_eager {
        return Ok(devices);
    }
    let phase = |devices, work| -> Result<Vec<CudaDevice>> {
        Ok(together(devices, work)?.into_iter().map(|(device, ())| device).collect())
    };
    let captured = phase(devices, CudaDevice::capture)?;
    if has_collectives { phase(captured, CudaDevice::replay_every_bucket) } else { Ok(captured) }
}

/// Runs `work`, which has collectives, on a thread for each rank, and returns each rank with its
/// result. The first error or panic ends the wait, since the others may be waiting for that rank.
pub(crate) fn together<T: Send + 'static, U: Send + 'static>(
    ranks: Vec<T>,
    work: fn(&mut T) -> Result<U>,
) -> Result<Vec<(T, U)>> {
    let count = ranks.len();
    let (sender, finished) = mpsc::channel();
    for (index, mut rank) in ranks.into_iter().enumerate() {
        let sender = sender.clone();
        thread::Builder::new().spawn(move || {
            let result = catch_panic(|| work(&mut rank));
            _ = sender.send((index, rank, result));
        })?;
    }
    let deadline = Instant::now() + MEETING_TIMEOUT;
    let mut done = BTreeMap::new();
    while done.len() < count {
        let next = finished.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let (error, failed) = match next {
            Ok((index, rank, Ok(result))) => {
                done.insert(index, (rank, result));
                continue;
            }
            Ok((index, rank, Err(error))) => (error.context(format!("GPU {index}")), Some(rank)),
            Err(_) => (timed_out(), None),
        };
        if count > 1 {
            // Freeing any rank's memory would wait for the collective that hangs.
            std::mem::forget((done, failed, finished));
        }
        return Err(error);
    }
    Ok(done.into_values().collect())
}

fn timed_out() -> anyhow::Error {
    let nccl = ask_nccl().map(|answer| format!("; {answer}")).unwrap_or_default();
    anyhow!("the GPUs have not started after {MEETING_TIMEOUT:?}{nccl}; try NCCL_DEBUG=INFO")
}
