//! The vector building blocks of every kernel.
//!
//! Kernels are written once, over vectors of 16 floats: one AVX-512 register, two of AVX2, four
//! of NEON or SSE. `dispatch!` compiles them for each instruction set, which works only for code
//! that is inlined into it. Hence `#[inline(always)]`, and loops where closures would be usual.

use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x8, f32x16, i32x16, u32x8, u32x16};
use half::{bf16, f16};

pub(crate) const LANES: usize = 16;

/// One vector of 16-bit floats.
pub(crate) type Halves = [u16; LANES];

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub struct Isa {
    name: &'static str,
    pub(crate) level: Level,
}

impl Isa {
    pub fn best() -> Self {
        Self::available()[0]
    }

    /// The fastest first, and the portable one last.
    pub fn available() -> Vec<Self> {
        let detected = Level::new();
        let isa = |name, level| Self { name, level };
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            available.extend(detected.as_avx512().map(|simd| isa("avx512", simd.level())));
            available.extend(detected.as_avx2().map(|simd| isa("avx2", simd.level())));
        }
        #[cfg(target_arch = "aarch64")]
        available.extend(detected.as_neon().map(|simd| isa("neon", simd.level())));
        available.push(isa("portable", Level::baseline()));
        available
    }

    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Whether a vector fits in one of 32 registers, which allows larger tiles. It is a constant
/// wherever this is inlined.
#[inline(always)]
pub(crate) fn is_wide<S: Simd>(simd: S) -> bool {
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        level if level.as_avx512().is_some() => true,
        _ => false,
    }
}

/// A 16-bit float format, and the order in which it keeps a vector's lanes.
pub(crate) trait Format {
    fn index(lane: usize) -> usize;
    fn to_f32(bits: u16) -> f32;
    fn widen<S: Simd>(simd: S, halves: &Halves) -> f32x16<S>;

    /// Two vectors at once, with their lanes in whichever order is the cheapest.
    #[inline(always)]
    fn widen_pair<S: Simd>(simd: S, [first, second]: &[Halves; 2]) -> [f32x16<S>; 2] {
        [Self::widen(simd, first), Self::widen(simd, second)]
    }

    /// Puts the lanes of such a pair, or of sums of them, in order.
    #[inline(always)]
    fn untangle<S: Simd>(pair: [f32x16<S>; 2]) -> [f32x16<S>; 2] {
        pair
    }
}

/// Lanes `i` and `i + 8` share a 32-bit word, so that a shift and a mask widen all sixteen.
pub(crate) struct Bf16;

impl Format for Bf16 {
    fn index(lane: usize) -> usize {
        lane % 8 * 2 + lane / 8
    }

    fn to_f32(bits: u16) -> f32 {
        bf16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, halves: &Halves) -> f32x16<S> {
        let pairs = u32x8::load_array(simd, bytemuck::cast(*halves));
        f32x8::from_bits(pairs << 16).combine(f32x8::from_bits(pairs & 0xffff_0000))
    }

    #[inline(always)]
    fn widen_pair<S: Simd>(simd: S, pair: &[Halves; 2]) -> [f32x16<S>; 2] {
        let pairs = u32x16::load_array(simd, bytemuck::cast(*pair));
        [f32x16::from_bits(pairs << 16), f32x16::from_bits(pairs & 0xffff_0000)]
    }

    #[inline(always)]
    fn untangle<S: Simd>([lows, highs]: [f32x16<S>; 2]) -> [f32x16<S>; 2] {
        let (lows, highs) = (lows.split(), highs.split());
        [lows.0.combine(highs.0), lows.1.combine(highs.1)]
    }
}

pub(crate) struct F16;

impl Format for F16 {
    fn index(lane: usize) -> usize {
        lane
    }

    fn to_f32(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, halves: &Halves) -> f32x16<S> {
        // The level is a constant wherever this is inlined, so only one branch is compiled in.
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{__m128i, _mm256_cvtph_ps, _mm512_cvtph_ps};
            if simd.level().as_avx512().is_some() {
                // SAFETY: the level proves that the processor has AVX-512F.
                let lanes = unsafe { _mm512_cvtph_ps(bytemuck::cast(*halves)) };
                return f32x16::load_array(simd, bytemuck::cast(lanes));
            }
            if simd.level().as_avx2().is_some() {
                let [low, high]: [__m128i; 2] = bytemuck::cast(*halves);
                // SAFETY: the level is x86-64-v3, which includes F16C.
                let lanes = unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] };
                return f32x16::load_array(simd, bytemuck::cast(lanes));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if simd.level().as_neon().is_some() {
            use std::arch::aarch64::{uint16x4_t, vcvt_f32_f16, vreinterpret_f16_u16};
            let quarters: [uint16x4_t; 4] = bytemuck::cast(*halves);
            // SAFETY: the level proves that the processor has NEON.
            let lanes = quarters.map(|bits| unsafe { vcvt_f32_f16(vreinterpret_f16_u16(bits)) });
            return f32x16::load_array(simd, bytemuck::cast(lanes));
        }
        // Move sign, exponent and mantissa to their places, then correct the exponent's bias.
        let bits = i32x16::load_array(simd, halves.map(i32::from));
        let moved = ((bits & 0x8000) << 16) | ((bits & 0x7fff) << 13);
        let special = (bits & 0x7c00).simd_eq(0x7c00);
        let moved = special.select(moved | 0x7f80_0000, moved);
        moved.bitcast::<f32x16<S>>() * f32::from_bits((127 + 127 - 15) << 23)
    }
}

/// Starts fetching a cache line into the second-level cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The inner loop of attention's GEMMs: `sums[r][p] += Σₖ rows[r][k] · panels[p][k]`.
///
/// Each lane of each sum adds its terms in the order of `k`, so the shape of the tile cannot
/// change a result. The sums stay in registers.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, F: Format, const R: usize, const P: usize>(
    simd: S,
    sums: &mut [[f32x16<S>; P]; R],
    mut rows: [&[f32]; R],
    mut panels: [&[Halves]; P],
) {
    // Cutting all slices to one length lets the compiler drop the bounds checks.
    let depth = panels[0].len();
    for row in &mut rows {
        *row = &row[..depth];
    }
    for panel in &mut panels {
        *panel = &panel[..depth];
    }
    for k in 0..depth {
        for p in 0..P {
            let weights = F::widen(simd, &panels[p][k]);
            for r in 0..R {
                sums[r][p] = weights.mul_add(rows[r][k], sums[r][p]);
            }
        }
    }
}

/// `eˣ` to about 2 units in the last place. It is exactly 1 at 0, exactly 0 where the result would
/// be near the subnormal range (which is slow to compute with), and stays finite.
#[inline(always)]
pub(crate) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const LIMIT: f32 = 80.0;
    /// Adding it rounds to an integer, which lands in the low bits of the mantissa.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts; the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // eˣ = 2ⁿ · eʳ, with |r| ≤ ln 2 / 2.
    let splat = |value: f32| f32x16::splat(x.simd, value);
    let x = x.simd_gt(LIMIT).select(splat(LIMIT), x);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    let mut series = splat(TAYLOR[0]);
    for coefficient in &TAYLOR[1..] {
        series = series.mul_add(r, *coefficient);
    }
    let power = f32x16::from_bits((rounded.to_bits() + 127) << 23);
    x.simd_lt(-LIMIT).select(splat(0.0), series * power)
}

/// Loads up to 16 values, and `filler` in the lanes beyond them.
#[inline(always)]
pub(crate) fn load<S: Simd>(simd: S, values: &[f32], filler: f32) -> f32x16<S> {
    if let Some(whole) = values.first_chunk() {
        return f32x16::load_array_ref(simd, whole);
    }
    let mut lanes = [filler; LANES];
    lanes[..values.len()].copy_from_slice(values);
    f32x16::load_array(simd, lanes)
}

/// Stores as many lanes as `out` has room for.
#[inline(always)]
pub(crate) fn store<S: Simd>(vector: f32x16<S>, out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => vector.store_array(whole),
        None => out.copy_from_slice(&vector.to_array()[..out.len()]),
    }
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;

    use super::*;

    fn check_widening<F: Format>() {
        for isa in Isa::available() {
            for first in (0..=u16::MAX).step_by(LANES) {
                let halves: Halves = std::array::from_fn(|index| first + index as u16);
                let lanes = dispatch!(isa.level, simd => F::widen(simd, &halves).to_array());
                for (lane, got) in lanes.into_iter().enumerate() {
                    let wanted = F::to_f32(halves[F::index(lane)]);
                    let same = got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan();
                    assert!(same, "{}: {got} is not {wanted}", isa.name());
                }
            }
        }
    }

    #[test]
    fn every_16_bit_value_widens_exactly() {
        check_widening::<Bf16>();
        check_widening::<F16>();
    }

    #[test]
    fn exp_is_accurate_and_exact_where_softmax_needs_it() {
        for isa in Isa::available() {
            let exp = |x: f32| dispatch!(isa.level, simd => exp(f32x16::splat(simd, x))[0]);
            for x in (-8000..=8000).map(|step| step as f32 / 100.0) {
                let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 3e-7, "{}: exp({x}) is off by {error}", isa.name());
            }
            assert_eq!([exp(0.0), exp(-81.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::INFINITY).is_finite() && exp(f32::NAN).is_nan());
        }
    }
}
