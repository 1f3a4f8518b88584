//! Widens a panel's scales and zero points, once for all the tiles that pass over it.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use inferrum_model::{Code, Dtype, ScaleType};

use crate::formats::{F16, Fp8, Widen, extend};
use crate::matrix::{Panel, Shape};
use crate::simd::{Isa, LANES};

/// For one block of inputs, and each of a panel's outputs.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Factors {
    pub scales: [f32; LANES],
    pub zero_points: [f32; LANES],
}

/// `out` has room for each block.
pub(super) fn widen(isa: Isa, shape: Shape, panel: &Panel, out: &mut [Factors]) {
    let Some(groups) = shape.packing.groups else {
        return out.fill(Factors { scales: [1.0; LANES], ..Factors::default() });
    };
    dispatch!(isa.level, simd => {
        for (group, blocks) in out.chunks_mut(groups.size / shape.block_size).enumerate() {
            let scales = scales(simd, groups.scale_type, panel.group_scales, group);
            let zero_points = match panel.zero_points.get(group) {
                Some(own) => extend(simd, own).to_float(),
                None => f32x16::splat(simd, f32::from(Code::INT4_ZERO)),
            };
            for block in blocks {
                scales.store_array(&mut block.scales);
                zero_points.store_array(&mut block.zero_points);
            }
        }
    });
}

#[inline(always)]
fn scales<S: Simd>(simd: S, scale_type: ScaleType, bytes: &[u8], group: usize) -> f32x16<S> {
    match scale_type {
        ScaleType::Float(Dtype::F32) => f32x16::load_array(simd, vector(bytes, group)),
        ScaleType::Float(Dtype::F16) => F16::widen(simd, &vector(bytes, group)),
        ScaleType::Float(Dtype::Bf16) => {
            (extend::<S, u16>(simd, &vector(bytes, group)) << 16).bitcast()
        }
        ScaleType::E4m3 => Fp8::widen(simd, &vector(bytes, group)) * Fp8::UNIT,
        // The smallest code, for 2⁻¹²⁷, is taken for zero.
        ScaleType::E8m0 => (extend::<S, u8>(simd, &vector(bytes, group)) << 23).bitcast(),
    }
}

/// The vector at `index`, of those that `bytes` holds.
#[inline(always)]
fn vector<T: Pod>(bytes: &[u8], index: usize) -> [T; LANES] {
    const { assert!(cfg!(target_endian = "little")) };
    let size = size_of::<[T; LANES]>();
    bytemuck::pod_read_unaligned(&bytes[index * size..][..size])
}
