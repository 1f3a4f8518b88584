//! All that happens to a token's queries, keys and values between their GEMM and attention.

use fearless_simd::prelude::*;

use crate::operations::LoadedAttention;
use crate::rowwise;

/// Writes the cosines of a position's angles, then their sines.
pub(crate) fn rotation(frequencies: &[f32], position: u32, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
        (*sin, *cos) = (position as f32 * frequency).sin_cos();
    }
}

/// Applies whichever the layer has of a bias, a QK norm, RoPE and query scaling. `rotation` is empty
/// in a layer without RoPE.
#[inline(always)]
pub(crate) fn finish_qkv<S: Simd>(
    simd: S,
    layer: &LoadedAttention,
    rotation: &[f32],
    position: u32,
    row: &mut [f32],
) {
    let heads = layer.spec.heads;
    rowwise::add(row, &layer.qkv_bias, 1.0);
    let queries_and_keys = &mut row[..heads.q_width() + heads.kv_width()];
    for (index, head) in queries_and_keys.chunks_mut(heads.dim).enumerate() {
        if let Some(epsilon) = layer.spec.qk_norm_epsilon {
            let (of_queries, of_keys) = layer.qk_norm_weights.split_at(heads.dim);
            let weight = if index < heads.query { of_queries } else { of_keys };
            rowwise::rms_norm(simd, head, weight, epsilon);
        }
        let (rotated, unrotated) = head.split_at_mut(rotation.len());
        rotate(rotated, rotation);
        rowwise::scale(unrotated, layer.spec.unrotated_scale);
    }
    if let Some(scaling) = layer.spec.query_scaling {
        rowwise::scale(&mut row[..heads.q_width()], scaling.factor(position));
    }
}

/// Each value in the first half pairs with its match in the second.
#[inline(always)]
fn rotate(values: &mut [f32], rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (xs, ys) = values.split_at_mut(cosines.len());
    for (((x, y), cos), sin) in xs.iter_mut().zip(ys).zip(cosines).zip(sines) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
