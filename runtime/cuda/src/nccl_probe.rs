//! Checks that values arrive whole between the GPUs. With a faulty bus or IOMMU they may not.

use anyhow::{Context, Result, ensure};
use half::bf16;
use inferrum_model::Rank;

use crate::driver::{DeviceMemory, Gpu};
use crate::kernels::CudaKernels;

/// Values from each rank.
const COUNT: usize = 1 << 16;

/// Its memory is allocated ahead, since none may be once collectives have begun.
pub(crate) struct Probe {
    rank: Rank,
    own: DeviceMemory,
    all: DeviceMemory,
}

/// So small that bf16 holds the sum over any number of ranks exactly.
fn value(rank: usize, index: usize) -> f32 {
    ((index / (rank + 1) + rank) % 4) as f32
}

impl Probe {
    pub fn new(gpu: &Gpu, rank: Rank) -> Result<Self> {
        gpu.bind()?;
        let allocate = |count| DeviceMemory::new(gpu, count * size_of::<bf16>(), "NCCL's check");
        Ok(Self { rank, own: allocate(COUNT)?, all: allocate(rank.count * COUNT)? })
    }

    /// Every rank must call it.
    pub fn check(&self, kernels: &CudaKernels) -> Result<()> {
        let stream = &kernels.stream;
        let Rank { index: own, count: ranks } = self.rank;
        let comm = kernels.comm.as_ref().context("there is no communicator")?;
        stream.gpu().bind()?;
        let values = |count, at: &dyn Fn(usize) -> f32| -> Vec<bf16> {
            (0..count).map(|index| bf16::from_f32(at(index))).collect()
        };

        stream.write(&values(COUNT, &|index| value(own, index)), &self.own)?;
        comm.all_gather(stream, &self.own, &self.all, COUNT)?;
        // A read would wait inside the driver, where it may hold up the other ranks.
        stream.synchronize()?;
        let wanted = values(ranks * COUNT, &|index| value(index / COUNT, index % COUNT));
        let is_gathered = stream.read::<bf16>(&self.all, 0..ranks * COUNT)? == wanted;

        stream
            .write(&values(ranks * COUNT, &|index| value(own, index + index / COUNT)), &self.all)?;
        comm.reduce_scatter(stream, &self.all, &self.own, COUNT)?;
        stream.synchronize()?;
        let sum = |index| (0..ranks).map(|rank| value(rank, own * COUNT + index + own)).sum();
        let is_summed = stream.read::<bf16>(&self.own, 0..COUNT)? == values(COUNT, &sum);
        ensure!(is_gathered && is_summed, "NCCL delivered wrong values; try NCCL_P2P_DISABLE=1");
        Ok(())
    }
}
