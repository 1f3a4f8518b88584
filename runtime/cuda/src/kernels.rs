//! The decoder's operations, as launches on one stream.
//!
//! Every launch is safe for the same reasons. The program was compiled for the model whose buffers
//! the decoder passes; those and the ones here have room for the capacity, which no layout exceeds;
//! and the encoder has checked the indices in the packet.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use inferrum_engine::Step;
use inferrum_model::{Config, Heads, Kernels, Rank, Rows};

use crate::blocks::Copier;
use crate::driver::{Address, Blas, Comm, DeviceMemory, Pinned, Product, Stream};
use crate::experts::{Launcher, Mixer, Share};
use crate::loader::{Buffer, Cuda, Experts, Matrix, address_of};
use crate::packet::{Capacity, Encoder, Layout, Sampled, Work};
use crate::program::{Program, ROW, VECTOR, padded, partial_bytes};

pub(crate) struct CudaKernels {
    pub stream: Arc<Stream>,
    /// Of the step that the operations work on.
    pub layout: Layout,
    pub encoder: Encoder,
    /// Absent until the memory that is left for it is known.
    pub cache: Option<Arc<DeviceMemory>>,
    /// The token last sampled for each slot.
    pub last_samples: DeviceMemory,
    /// One `Sampled` for each logit row.
    pub results: DeviceMemory,
    /// Absent for a rank that is alone.
    pub comm: Option<Comm>,
    pub rank: Rank,
    pub mixer: Option<Mixer>,
    pub program: Arc<Program>,
    pub blas: Blas,
    config: Config,
    packet: DeviceMemory,
    frequencies: DeviceMemory,
    /// Each token's cosines and sines, which all layers share.
    rotations: DeviceMemory,
    partials: DeviceMemory,
    edited_logits: DeviceMemory,
}

impl CudaKernels {
    pub fn new(
        stream: &Arc<Stream>,
        program: Arc<Program>,
        config: &Config,
        rank: Rank,
        capacity: Capacity,
        wave: usize,
    ) -> Result<Self> {
        let allocate = |len| {
            DeviceMemory::new(stream.gpu(), len, "steps (--max-num-batched-tokens, --max-num-seqs)")
        };
        let tuning = program.tuning;
        let encoder = Encoder::new(config, rank, capacity, wave, tuning);
        let partials = encoder.max_partials() * config.num_kv_heads * tuning.tile_queries;
        let mixer = |mixture| {
            Mixer::new(stream.gpu(), config, Share { mixture, rank, tuning }, capacity.tokens)
        };
        let (logit_rows, f32_bytes) = (capacity.spans_in(capacity.tokens), size_of::<f32>());
        let kernels = Self {
            stream: Arc::clone(stream),
            layout: encoder.layout(1),
            cache: None,
            last_samples: allocate(capacity.sequences * size_of::<u32>())?,
            results: allocate(logit_rows * size_of::<Sampled>())?,
            comm: None,
            rank,
            mixer: config.mixture.map(mixer).transpose()?,
            config: config.clone(),
            program,
            blas: Blas::new(stream)?,
            packet: allocate(encoder.max_bytes())?,
            frequencies: allocate(config.head_dim / 2 * f32_bytes)?,
            rotations: allocate(capacity.tokens * config.head_dim * f32_bytes)?,
            partials: allocate(partials * partial_bytes(config))?,
            edited_logits: allocate(logit_rows * padded(config.vocab_size) * f32_bytes)?,
            encoder,
        };
        for memory in [&kernels.last_samples, &kernels.results] {
            stream.fill(memory, 0..memory.len(), 0)?;
        }
        stream.write(&config.rope.frequencies(config.head_dim), &kernels.frequencies)?;
        Ok(kernels)
    }

    pub fn allocate_cache(&mut self, num_blocks: usize) -> Result<()> {
        let len = num_blocks * self.config.kv_block_bytes();
        self.cache = Some(Arc::new(DeviceMemory::new(self.stream.gpu(), len, "the KV cache")?));
        Ok(())
    }

    pub fn copier(&self) -> Result<Copier> {
        let cache = self.cache.clone().context("there is no cache")?;
        Copier::new(Stream::new(self.stream.gpu())?, &self.config, cache)
    }

    pub fn num_blocks(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len() / self.config.kv_block_bytes())
    }

    /// Writes `step`, padded to `bucket` tokens, into `staging`, and returns its size.
    pub fn encode(&mut self, step: &Step, bucket: usize, staging: &mut Pinned) -> Result<usize> {
        self.layout = self.encoder.layout(bucket);
        self.encoder.encode(step, &self.layout, self.num_blocks(), staging.bytes())
    }

    /// Makes the step that was encoded last the one that the operations work on.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    pub unsafe fn upload(&self, staging: &mut Pinned, len: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.stream.upload(&staging.bytes()[..len], &self.packet, 0) }
    }

    /// Encodes and uploads, and waits for that.
    pub fn set_step(&mut self, step: &Step, bucket: usize, staging: &mut Pinned) -> Result<()> {
        let len = self.encode(step, bucket, staging)?;
        // SAFETY: `staging` is borrowed until the stream has been waited for.
        unsafe { self.upload(staging, len) }?;
        self.stream.synchronize()
    }

    fn in_packet(&self, offset: usize) -> Address {
        self.packet.address() + offset as Address
    }

    /// Where a layer's first `blocks` lie in the cache, in bytes.
    pub fn pages(&self, layer: usize, blocks: usize) -> Range<usize> {
        let page_bytes = self.config.kv_block_bytes() / self.config.layers.len();
        let start = layer * self.num_blocks() * page_bytes;
        start..start + blocks * page_bytes
    }

    /// Null while there is no cache: a step can then hold only padding, which uses none.
    fn layer_cache(&self, layer: usize) -> Address {
        let offset = self.pages(layer, 0).start;
        self.cache.as_ref().map_or(0, |cache| cache.address() + offset as Address)
    }

    fn rows(&self, buffer: &Buffer) -> usize {
        match buffer.rows {
            Rows::Tokens => self.layout.tokens.count,
            Rows::Logits => self.layout.logit_rows.count,
            Rows::Group => self.rank.count * self.layout.tokens.count,
        }
    }

    fn comm(&self) -> Result<&Comm> {
        self.comm.as_ref().context("a rank that is alone has no collectives")
    }

    fn mixer(&self) -> Result<(&Mixer, Launcher<'_>)> {
        let (mixer, program) = self
            .mixer
            .as_ref()
            .zip(self.program.experts.as_ref())
            .context("the model has no experts")?;
        let (bucket, group) = (self.layout.tokens.count, self.in_packet(self.layout.group.offset));
        Ok((mixer, Launcher { stream: &self.stream, program, bucket, group }))
    }
}

impl Kernels<Cuda> for CudaKernels {
    fn embed(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        let arguments = [
            self.in_packet(self.layout.tokens.offset),
            self.last_samples.address(),
            table.memory.address(),
            self.frequencies.address(),
            out.memory.address(),
            self.rotations.address(),
        ];
        // SAFETY: see the module.
        unsafe { self.program.embed.launch(&self.stream, (self.rows(out), 1), arguments) }
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        bias: Option<&DeviceMemory>,
        weight: &DeviceMemory,
        out: &mut Buffer,
    ) -> Result<()> {
        let delta = delta.map_or(0, |delta| delta.memory.address());
        let arguments = [
            residual.memory.address(),
            delta,
            address_of(bias),
            weight.address(),
            out.memory.address(),
        ];
        // SAFETY: see the module.
        unsafe { self.program.add_rms_norm.launch(&self.stream, (self.rows(out), 1), arguments) }
    }

    fn matmul(&mut self, input: &Buffer, weights: &Matrix, out: &mut Buffer) -> Result<()> {
        assert_eq!((input.width, out.width), (weights.inputs, weights.outputs));
        self.blas.multiply(&Product {
            input: &input.memory,
            weights: &weights.memory,
            out: &out.memory,
            out_is_f32: out.is_f32,
            rows: self.rows(input),
            inputs: weights.inputs,
            outputs: weights.outputs,
        })
    }

    fn rope_and_store(
        &mut self,
        layer: usize,
        heads: &Heads<DeviceMemory>,
        qkv: &mut Buffer,
    ) -> Result<()> {
        let grid = (self.rows(qkv), qkv.width.div_ceil(ROW.threads * 2 * VECTOR));
        let rows = self.in_packet(self.layout.tokens.offset);
        let arguments = [
            rows,
            self.rotations.address(),
            address_of(&heads.bias),
            address_of(&heads.norms),
            qkv.memory.address(),
            self.layer_cache(layer),
        ];
        // SAFETY: see the module.
        unsafe { self.program.rope_and_store.launch(&self.stream, grid, arguments) }
    }

    fn attention(
        &mut self,
        layer: usize,
        heads: &Heads<DeviceMemory>,
        qkv: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        let Layout { full, windowed, lists, .. } = self.layout;
        let Work { items: work_items, merges } =
            self.config.layers[layer].window.map_or(full, |_| windowed);
        let (partials, out) = (self.partials.address(), out.memory.address());
        let grid = |count: usize| (count * self.config.num_kv_heads, 1);
        let arguments = [
            self.in_packet(work_items.offset),
            self.in_packet(lists),
            qkv.memory.address(),
            self.layer_cache(layer),
            address_of(&heads.sinks),
            partials,
            out,
        ];
        // SAFETY: see the module.
        unsafe { self.program.attention.launch(&self.stream, grid(work_items.count), arguments) }?;
        let arguments = [self.in_packet(merges.offset), partials, address_of(&heads.sinks), out];
        // SAFETY: see the module.
        unsafe { self.program.merge_attention.launch(&self.stream, grid(merges.count), arguments) }
    }

    fn swiglu(&mut self, gate_up: &Buffer, out: &mut Buffer) -> Result<()> {
        let grid = (self.rows(out), out.width.div_ceil(ROW.threads * VECTOR));
        let arguments = [gate_up.memory.address(), out.memory.address()];
        // SAFETY: see the module.
        unsafe { self.program.swiglu.launch(&self.stream, grid, arguments) }
    }

    fn all_gather(&mut self, input: &Buffer, out: &mut Buffer) -> Result<()> {
        let count = self.rows(input) * input.width;
        self.comm()?.all_gather(&self.stream, &input.memory, &out.memory, count)
    }

    fn route(&mut self, logits: &Buffer, bias: Option<&DeviceMemory>) -> Result<()> {
        let (mixer, launcher) = self.mixer()?;
        mixer.route(&launcher, logits.memory.address(), address_of(bias))
    }

    fn experts(&mut self, input: &Buffer, experts: &Experts, out: &mut Buffer) -> Result<()> {
        let (mixer, launcher) = self.mixer()?;
        mixer.mix(&launcher, input.memory.address(), experts, out.memory.address())
    }

    fn reduce_scatter(&mut self, input: &Buffer, out: &mut Buffer) -> Result<()> {
        let count = self.rows(out) * out.width;
        self.comm()?.reduce_scatter(&self.stream, &input.memory, &out.memory, count)
    }

    fn gather_logit_rows(&mut self, input: &Buffer, out: &mut Buffer) -> Result<()> {
        let rows = self.in_packet(self.layout.logit_rows.offset);
        let arguments = [rows, input.memory.address(), out.memory.address()];
        // SAFETY: see the module.
        unsafe {
            self.program.gather_logit_rows.launch(&self.stream, (self.rows(out), 1), arguments)
        }
    }

    fn sample(&mut self, logits: &Buffer) -> Result<()> {
        let arguments = [
            self.in_packet(self.layout.logit_rows.offset),
            self.in_packet(self.layout.lists),
            logits.memory.address(),
            self.edited_logits.address(),
            self.last_samples.address(),
            self.results.address(),
        ];
        // SAFETY: see the module.
        unsafe { self.program.sample.launch(&self.stream, (self.rows(logits), 1), arguments) }
    }
}
