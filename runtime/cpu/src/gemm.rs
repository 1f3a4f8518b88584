//! The GEMM of f32 activations and packed 16-bit weights.
//!
//! A task takes a run of strips. It takes each, while that is in its core's cache, down a block of
//! rows, in tiles of as many sums as the registers hold: 6 rows by 1 panel with AVX2 and NEON, 8
//! by 2 with AVX-512. Three rows or fewer take both panels at once, to hide the FMA's latency.
//!
//! Meanwhile it prefetches the next strip at an even pace, so memory and arithmetic work at the
//! same time whatever the number of rows.

use std::hint::black_box;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use crate::matrix::{Line, Matrix, STRIP_PANELS, STRIP_WIDTH};
use crate::pool::{Disjoint, Pool};
use crate::simd::{Bf16, F16, Format, Isa, LANES, is_wide, prefetch, store};

/// Of activations in one block of rows, which should stay in the second-level cache.
const BLOCK_BYTES: usize = 384 << 10;

/// `out = input · weightsᵀ`, for as many rows as `input` has.
pub(crate) struct Gemm<'a> {
    pub input: &'a [f32],
    pub weights: &'a Matrix,
    pub out: Disjoint<'a, f32>,
}

pub(crate) fn matmul(isa: Isa, pool: &mut Pool, input: &[f32], weights: &Matrix, out: &mut [f32]) {
    if input.is_empty() {
        return;
    }
    grouped_matmul(isa, pool, &[Gemm { input, weights, out: Disjoint::new(out) }]);
}

/// Runs several GEMMs in one parallel region, since each may be too small for a region of its own.
pub(crate) fn grouped_matmul(isa: Isa, pool: &mut Pool, gemms: &[Gemm]) {
    // Prefetching starts anew in each task, so a single GEMM has just one for each thread. Several
    // differ in size, and need more to come out even.
    let tasks = pool.threads() * if gemms.len() > 1 { 4 } else { 1 };
    let parts = tasks.div_ceil(gemms.len().max(1));
    pool.run(gemms.len() * parts, |task| {
        let gemm = &gemms[task / parts];
        let part = task % parts;
        let count = gemm.weights.outputs.div_ceil(STRIP_WIDTH);
        let strips = count * part / parts..count * (part + 1) / parts;
        if gemm.weights.is_bf16 {
            dispatch!(isa.level, simd => gemm.multiply::<_, Bf16>(simd, is_wide(simd), strips));
        } else {
            dispatch!(isa.level, simd => gemm.multiply::<_, F16>(simd, is_wide(simd), strips));
        }
    });
}

/// Moves through the next strip while the tiles pass over this one. Asking for a line twice is far
/// from free, so each pass takes only its share.
struct Prefetcher {
    next: *const Line,
    /// A line is asked for at each input whose index has none of these bits.
    pace: usize,
}

impl Gemm<'_> {
    #[inline(always)]
    fn multiply<S: Simd, F: Format>(&self, simd: S, wide: bool, strips: Range<usize>) {
        let weights = self.weights;
        let tile_rows = if wide { 8 } else { 6 };
        let rows = self.input.len() / weights.inputs;
        let blocks = size_of_val(self.input).div_ceil(BLOCK_BYTES).max(1);
        let block = rows.div_ceil(blocks).max(1).next_multiple_of(tile_rows);
        for first in (0..rows).step_by(block) {
            let end = rows.min(first + block);
            let passes =
                (end - first).div_ceil(tile_rows) * if wide || end - first <= 3 { 1 } else { 2 };
            for strip in strips.clone() {
                let is_last = strip + 1 == strips.end;
                let mut prefetcher = Prefetcher {
                    next: weights.strip(strip + usize::from(!is_last)).as_ptr(),
                    pace: if is_last { usize::MAX } else { (1 << passes.ilog2()) - 1 },
                };
                let mut row = first;
                while row < end {
                    let at = (row, strip);
                    row += match end - row {
                        8.. if wide => self.tiles::<S, F, 8, 2>(simd, at, &mut prefetcher),
                        7 if wide => self.tiles::<S, F, 7, 2>(simd, at, &mut prefetcher),
                        6 if wide => self.tiles::<S, F, 6, 2>(simd, at, &mut prefetcher),
                        5 if wide => self.tiles::<S, F, 5, 2>(simd, at, &mut prefetcher),
                        4 if wide => self.tiles::<S, F, 4, 2>(simd, at, &mut prefetcher),
                        6.. => self.tiles::<S, F, 6, 1>(simd, at, &mut prefetcher),
                        5 => self.tiles::<S, F, 5, 1>(simd, at, &mut prefetcher),
                        4 => self.tiles::<S, F, 4, 1>(simd, at, &mut prefetcher),
                        3 => self.tiles::<S, F, 3, 2>(simd, at, &mut prefetcher),
                        2 => self.tiles::<S, F, 2, 2>(simd, at, &mut prefetcher),
                        _ => self.tiles::<S, F, 1, 2>(simd, at, &mut prefetcher),
                    };
                }
            }
        }
    }

    /// Computes `R` rows of a strip, `P` panels at a time, and returns `R`.
    #[inline(always)]
    fn tiles<S: Simd, F: Format, const R: usize, const P: usize>(
        &self,
        simd: S,
        (first_row, strip): (usize, usize),
        prefetcher: &mut Prefetcher,
    ) -> usize {
        let &Matrix { inputs, outputs, .. } = self.weights;
        // Unless the rows are opaque, the compiler works out each one's address from the last, in
        // the loop. Cutting all slices to one length lets it drop the bounds checks.
        let lines = &self.weights.strip(strip)[..inputs];
        let mut rows = [self.input; R];
        for (row, values) in (first_row..).zip(&mut rows) {
            *values = &black_box(&values[row * inputs..])[..inputs];
        }
        for first_panel in (0..STRIP_PANELS).step_by(P) {
            let mut tile = Tile::<S, R, P>::new(simd, first_panel);
            let Prefetcher { mut next, pace } = *prefetcher;
            for k in 0..inputs {
                if k & pace == 0 {
                    prefetch(next.cast());
                    next = next.wrapping_add(1);
                }
                tile.add::<F>(&lines[k], |r| rows[r][k]);
            }
            prefetcher.next = next;
            for (row, sums) in (first_row..).zip(tile.sums) {
                let sums = if tile.is_paired() { F::untangle(sums) } else { sums };
                for (panel, &sum) in (first_panel..).zip(&sums[..P]) {
                    let column = outputs.min(strip * STRIP_WIDTH + panel * LANES);
                    let width = LANES.min(outputs - column);
                    // SAFETY: these columns belong to this strip, which only this task computes.
                    store(sum, unsafe { self.out.part(row * outputs + column, width) });
                }
            }
        }
        R
    }
}

/// Sums that stay in registers. Each lane adds its terms in the order of the inputs, so the shape
/// of the tile cannot change a result.
struct Tile<S: Simd, const R: usize, const P: usize> {
    simd: S,
    first_panel: usize,
    /// The first `P` of each row.
    sums: [[f32x16<S>; STRIP_PANELS]; R],
}

impl<S: Simd, const R: usize, const P: usize> Tile<S, R, P> {
    #[inline(always)]
    fn new(simd: S, first_panel: usize) -> Self {
        Self { simd, first_panel, sums: [[f32x16::splat(simd, 0.0); STRIP_PANELS]; R] }
    }

    /// Narrower registers have no room for both panels' weights at once.
    #[inline(always)]
    fn is_paired(&self) -> bool {
        P == STRIP_PANELS && is_wide(self.simd)
    }

    /// Takes one input: its weights, and its value in each row.
    #[inline(always)]
    fn add<F: Format>(&mut self, line: &Line, value: impl Fn(usize) -> f32) {
        if self.is_paired() {
            let weights = F::widen_pair(self.simd, line);
            for (r, sums) in self.sums.iter_mut().enumerate() {
                sums[0] = weights[0].mul_add(value(r), sums[0]);
                sums[1] = weights[1].mul_add(value(r), sums[1]);
            }
            return;
        }
        for p in 0..P {
            let weights = F::widen(self.simd, &line[self.first_panel + p]);
            for (r, sums) in self.sums.iter_mut().enumerate() {
                sums[p] = weights.mul_add(value(r), sums[p]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::memory::Arena;

    /// Multiples of 1/64 in [-1, 1): their gemms and sums are exact in every format.
    fn values(count: usize, seed: usize) -> Vec<f32> {
        (seed..seed + count).map(|i| (i * 2_654_435_761 / 512 % 128) as f32 / 64.0 - 1.0).collect()
    }

    #[test]
    fn every_tile_shape_gives_the_scalar_product() {
        let mut pool = Pool::new(3).unwrap();
        let sizes = [(1, 1), (15, 7), (33, 64), (48, 5), (100, 131)];
        for (isa, is_bf16) in
            Isa::available().into_iter().flat_map(|isa| [(isa, true), (isa, false)])
        {
            for (outputs, inputs) in sizes {
                let weights = values(outputs * inputs, 1);
                let matrix = Matrix::pack(
                    &mut pool,
                    &mut Arena::default(),
                    outputs,
                    inputs,
                    is_bf16,
                    |first, bits| {
                        for (bits, &weight) in bits.iter_mut().zip(&weights[first * inputs..]) {
                            let (brain, half) = (bf16::from_f32(weight), f16::from_f32(weight));
                            *bits = if is_bf16 { brain.to_bits() } else { half.to_bits() };
                        }
                        Ok(())
                    },
                );
                let matrix = matrix.unwrap();
                for rows in (0..=18).chain([29, 800]) {
                    let input = values(rows * inputs, 2);
                    let mut out = vec![f32::NAN; rows * outputs];
                    matmul(isa, &mut pool, &input, &matrix, &mut out);
                    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
                    let wanted: Vec<f32> = input
                        .chunks(inputs)
                        .flat_map(|row| weights.chunks(inputs).map(move |column| dot(row, column)))
                        .collect();
                    assert_eq!(out, wanted, "{isa:?}, {rows} × {inputs} × {outputs}");

                    // The tiles of AVX-512, also on a host without it.
                    out.fill(f32::NAN);
                    let gemm =
                        Gemm { input: &input, weights: &matrix, out: Disjoint::new(&mut out) };
                    let strips = 0..outputs.div_ceil(STRIP_WIDTH);
                    let portable = fearless_simd::Level::baseline();
                    if is_bf16 {
                        dispatch!(portable, simd => gemm.multiply::<_, Bf16>(simd, true, strips));
                    } else {
                        dispatch!(portable, simd => gemm.multiply::<_, F16>(simd, true, strips));
                    }
                    assert_eq!(out, wanted, "{rows} × {inputs} × {outputs}");
                }
            }
        }
    }
}
