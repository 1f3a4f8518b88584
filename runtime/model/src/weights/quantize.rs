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
/// Where the largest weight of a group may land, in steps of an int4. From 8 on it is clipped.
const INT4_REACHES: [f32; 7] = [7.1, 7.4, 7.7, 8.0, 8.3, 8.6, 8.9];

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
        let groups = Some(Groups::of(GROUP, ScaleType::Float(Dtype::F16)));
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
            let (scale, codes) = if self == Self::Int8 { int8(&group) } else { int4(&group) };
            out.group_scales.extend(scale.to_le_bytes());
            out.codes.extend_from_slice(&codes[..weights.len()]);
        }
    }
}

fn int8(group: &[f32; GROUP]) -> (f16, [u8; GROUP]) {
    let scale = f16::from_f32(largest_magnitude(group) / INT8_MAX);
    (scale, codes(&steps(group, reciprocal(scale.to_f32()), -INT8_MAX, INT8_MAX), 0))
}

/// The codes run from -8 to 7, so the scale takes the sign that gives the largest weight the longer
/// side. Of several such scales, it is the one with the least squared error, in which large weights
/// count for more. That keeps a model closer to its 16-bit self than the plain error does.
fn int4(group: &[f32; GROUP]) -> (f16, [u8; GROUP]) {
    let largest = largest_magnitude(group);
    let extreme = if group.contains(&largest) { largest } else { -largest };
    let importance = product(group, group);
    let mut best = (0.0, 0.0);
    for reach in INT4_REACHES {
        let steps = steps(group, -reach * reciprocal(extreme), -8.0, 7.0);
        let weighted = product(&steps, &importance);
        let correlation = dot(group, &weighted);
        // By least squares, the error falls by `scale * correlation`.
        let scale = correlation * reciprocal(dot(&steps, &weighted));
        if scale * correlation > best.1 {
            best = (scale, scale * correlation);
        }
    }
    let scale = f16::from_f32(best.0);
    let steps = steps(group, reciprocal(scale.to_f32()), -8.0, 7.0);
    (scale, codes(&steps, Code::INT4_ZERO))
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
fn product(left: &[f32; GROUP], right: &[f32; GROUP]) -> [f32; GROUP] {
    let mut product = *left;
    for (value, factor) in product.iter_mut().zip(right) {
        *value *= factor;
    }
    product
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
