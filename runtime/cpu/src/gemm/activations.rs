//! Converts activations to the form in which a packed matrix multiplies them.
//!
//! A row is cut into blocks that lie within one group of the weights. Each has its values, and then
//! a trailer. The values have 8 bits for int4 weights, 16 for int8 and FP4, and 32 for FP8. A block's
//! scale depends on its own values alone, so the batch cannot change a result.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u32x16};
use inferrum_model::Code;

use crate::matrix::Shape;
use crate::simd::{Isa, LANES, ROUNDER, load};

/// The words that end a block. Each is an f32.
#[derive(Clone, Copy)]
pub(super) struct Trailer {
    pub scale: f32,
    /// Of the block's integers. The weights' zero point multiplies it.
    pub sum: f32,
}

impl Trailer {
    pub const WORDS: usize = 2;

    #[inline(always)]
    pub fn read(words: [u32; Self::WORDS]) -> Self {
        Self { scale: f32::from_bits(words[0]), sum: f32::from_bits(words[1]) }
    }
}

/// How the rows are cut for one matrix.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    code: Code,
    /// The values of a row, before it is filled up with zeros.
    inputs: usize,
    /// The values of a block.
    size: usize,
    pub count: usize,
}

impl Blocks {
    pub fn of(shape: Shape) -> Self {
        let Shape { packing, inputs, block_size: size, .. } = shape;
        Self { code: packing.code, inputs, size, count: inputs.div_ceil(size) }
    }

    fn words_in_a_block(self) -> usize {
        let values_in_a_word = match self.code {
            Code::Int4 => 4,
            Code::Int8 | Code::E2m1 => 2,
            Code::E4m3 => 1,
        };
        Trailer::WORDS + self.size / values_in_a_word
    }

    pub fn words_in_a_row(self) -> usize {
        self.count * self.words_in_a_block()
    }

    pub fn convert(self, isa: Isa, rows: &[f32], out: &mut [u32]) {
        for (row, out) in rows.chunks(self.inputs).zip(out.chunks_mut(self.words_in_a_row())) {
            let blocks = row.chunks(self.size).zip(out.chunks_mut(self.words_in_a_block()));
            dispatch!(isa.level, simd => for (values, block) in blocks {
                let (out, words) = block.split_at_mut(block.len() - Trailer::WORDS);
                let trailer = match self.code {
                    Code::Int4 => quantize::<_, i8>(simd, values, out),
                    Code::Int8 | Code::E2m1 => quantize::<_, i16>(simd, values, out),
                    Code::E4m3 => copy(values, out),
                };
                words.copy_from_slice(&[trailer.scale.to_bits(), trailer.sum.to_bits()]);
            });
        }
    }
}

trait Integer: Pod {
    const MAX: f32;
    fn from_low_bits(bits: u32) -> Self;
}

impl Integer for i8 {
    const MAX: f32 = i8::MAX as f32;

    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        bits as Self
    }
}

impl Integer for i16 {
    const MAX: f32 = i16::MAX as f32;

    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        bits as Self
    }
}

/// NaN or an infinity among the values gives a scale that makes every product NaN or infinite.
#[inline(always)]
fn quantize<S: Simd, I: Integer>(simd: S, values: &[f32], out: &mut [u32]) -> Trailer {
    // The bits of magnitudes are in the order of their values, with NaN on top.
    let mut largest = u32x16::splat(simd, 0);
    for chunk in values.chunks(LANES) {
        largest = largest.max(load(simd, chunk, 0.0).abs().to_bits());
    }
    let scale = f32::from_bits(largest.reduce_max()) / I::MAX;
    let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut sums = f32x16::splat(simd, 0.0);
    let out = bytemuck::cast_slice_mut::<u32, I>(out).as_chunks_mut::<LANES>().0;
    let mut chunks = values.chunks(LANES);
    for out in out {
        let chunk = chunks.next().unwrap_or_default();
        let rounded = load(simd, chunk, 0.0).mul_add(factor, ROUNDER);
        sums += rounded - ROUNDER;
        for (out, bits) in out.iter_mut().zip(rounded.to_bits().to_array()) {
            *out = I::from_low_bits(bits);
        }
    }
    Trailer { scale, sum: sums.reduce_sum() }
}

#[inline(always)]
fn copy(values: &[f32], out: &mut [u32]) -> Trailer {
    let (copied, padding) = out.split_at_mut(values.len());
    copied.copy_from_slice(bytemuck::cast_slice(values));
    padding.fill(0);
    Trailer { scale: 1.0, sum: 0.0 }
}
