//! Quantizes a plain weight while it is loaded, with no calibration data.

use half::f16;

use super::encoding::{Code, Dtype, Groups, PackedRows, Packing, ScaleType};
use super::fp8;

const GROUP: usize = 32;
/// Sums are kept in this many parts, which lets the compiler use vectors.
const LANES: usize = 8;
/// Adding it rounds to an integer, which lands in the low bits of the mantissa.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const INT8_MAX: f32 = 127.0;
const INT4_MAX: f32 = 15.0;
/// The steps of an int4 that a group's range may span. Beyond 15, its ends are clipped.
const INT4_SPANS: [f32; 6] = [14.4, 14.8, 15.2, 15.6, 16.0, 16.4];

/// `--quantization`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quantization {
    Fp8,
    Int8,
    Int4,
}

impl Quantization {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "fp8" => Some(Self::Fp8),
            "int8" => Some(Self::Int8),
            "int4" => Some(Self::Int4),
            _ => None,
        }
    }

    pub fn packing(self) -> Packing {
        let groups = Groups::of(GROUP, ScaleType::Float(Dtype::F16));
        let groups = Some(Groups { has_zero_points: self == Self::Int4, ..groups });
        match self {
            Self::Fp8 => Packing::FP8_BY_ROW,
            Self::Int8 => Packing { code: Code::Int8, groups },
            Self::Int4 => Packing { code: Code::Int4, groups },
        }
    }

    /// For the output head, whose errors no later layer averages out. None leaves it as it is.
    pub(crate) fn of_the_head(self) -> Option<Self> {
        (self != Self::Fp8).then_some(Self::Int8)
    }

    /// Appends one row of finite weights to `out`.
    pub(super) fn add_row(self, row: &[f32], out: &mut PackedRows) {
        // Zero has no reciprocal, and any scale will do for it.
        let largest = Some(largest_magnitude(row)).filter(|it| it.is_normal()).unwrap_or(1.0);
        if self == Self::Fp8 {
            let scale = largest / fp8::MAX;
            out.codes.extend(row.iter().map(|weight| fp8::encode(weight / scale)));
            out.row_scales.push(scale);
            return;
        }
        // With the row's magnitude taken out, every group's scale is within the range of f16.
        out.row_scales.push(largest);
        for weights in row.chunks(GROUP) {
            let mut group = [0.0; GROUP];
            group[..weights.len()].copy_from_slice(weights);
            for weight in &mut group {
                *weight /= largest;
            }
            let (scale, codes) = if self == Self::Int8 {
                int8(&group)
            } else {
                let (scale, zero_point, codes) = int4(&group);
                out.zero_points.push(zero_point);
                (scale, codes)
            };
            out.group_scales.extend(scale.to_le_bytes());
            out.codes.extend_from_slice(&codes[..weights.len()]);
        }
    }
}

fn int8(group: &[f32; GROUP]) -> (f16, [u8; GROUP]) {
    let scale = f16::from_f32(largest_magnitude(group) / INT8_MAX);
    (scale, codes(&steps(group, reciprocal(scale.to_f32()), -INT8_MAX, INT8_MAX), 0))
}

/// Of several scales, each with its zero point, it takes the one with the least squared error.
fn int4(group: &[f32; GROUP]) -> (f16, u8, [u8; GROUP]) {
    let low = group.iter().fold(0.0, |low: f32, &weight| low.min(weight));
    let high = group.iter().fold(0.0, |high: f32, &weight| high.max(weight));
    let steps_around = |zero: f32, factor| steps(group, factor, -zero, INT4_MAX - zero);
    let (mut best_gain, mut best_scale, mut best_zero) = (0.0, 0.0, 0.0);
    for span in INT4_SPANS {
        let factor = span * reciprocal(high - low);
        // The middle of the range lands as near to the middle of the codes as it can.
        let zero =
            (INT4_MAX / 2.0 - low.midpoint(high) * factor).clamp(0.0, INT4_MAX) + ROUNDER - ROUNDER;
        let steps = steps_around(zero, factor);
        let correlation = dot(group, &steps);
        // By least squares, the error falls by `scale * correlation`.
        let scale = correlation * reciprocal(dot(&steps, &steps));
        if scale * correlation > best_gain {
            (best_gain, best_scale, best_zero) = (scale * correlation, scale, zero);
        }
    }
    let scale = f16::from_f32(best_scale);
    let steps = steps_around(best_zero, reciprocal(scale.to_f32()));
    (scale, best_zero as u8, codes(&steps, best_zero as u8))
}

/// Each weight times `factor`, rounded to a whole number from `min` to `max`.
#[inline]
fn steps(group: &[f32; GROUP], factor: f32, min: f32, max: f32) -> [f32; GROUP] {
    let mut steps = [0.0; GROUP];
    for (step, weight) in steps.iter_mut().zip(group) {
        *step = (weight * factor).clamp(min, max) + ROUNDER - ROUNDER;
    }
    steps
}

#[inline]
fn codes(steps: &[f32; GROUP], zero_point: u8) -> [u8; GROUP] {
    let mut codes = [0; GROUP];
    for (code, step) in codes.iter_mut().zip(steps) {
        *code = ((step + ROUNDER).to_bits() as u8).wrapping_add(zero_point);
    }
    codes
}

#[inline]
fn dot(left: &[f32; GROUP], right: &[f32; GROUP]) -> f32 {
    let mut sums = [0.0; LANES];
    for index in 0..GROUP {
        sums[index % LANES] += left[index] * right[index];
    }
    sums.iter().sum()
}

/// The bits of magnitudes are in the same order as their values, and compare faster.
#[inline]
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}

#[inline]
fn reciprocal(value: f32) -> f32 {
    if value.is_normal() { value.recip() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::Tensor;

    #[test]
    fn the_error_is_that_of_the_codes_width_at_any_magnitude_and_length() {
        for (quantization, bound) in
            [(Quantization::Fp8, 0.03), (Quantization::Int8, 0.005), (Quantization::Int4, 0.07)]
        {
            for (columns, magnitude) in [(1024, 1.0), (1000, 1e-12), (1000, 1e9), (64, 0.0)] {
                let row =
                    Tensor::uniform("row", &[columns], 0.0, magnitude).read_f32(0, 1).unwrap();
                let mut packed = PackedRows::default();
                quantization.add_row(&row, &mut packed);
                let decoded = packed.decode(quantization.packing(), columns);
                let norm = |values: &mut dyn Iterator<Item = f32>| {
                    values.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt()
                };
                let error = norm(&mut row.iter().zip(&decoded).map(|(a, b)| a - b));
                assert!(
                    error <= bound * norm(&mut row.iter().copied()),
                    "{quantization:?} {magnitude}: {error}"
                );
                assert_eq!(decoded.len(), columns);
            }
        }
    }
}
