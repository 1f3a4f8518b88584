//! Kernels that work on one row at a time.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use inferrum_model::Activation;

use crate::simd::{LANES, exp, load, store};

/// An empty `delta` adds nothing.
#[inline(always)]
pub(crate) fn add(row: &mut [f32], delta: &[f32], scale: f32) {
    row.iter_mut().zip(delta).for_each(|(value, delta)| *value += delta * scale);
}

#[inline(always)]
pub(crate) fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|value| *value *= factor);
}

#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(simd: S, row: &mut [f32], weight: &[f32], epsilon: f32) {
    let mut squares = f32x16::splat(simd, 0.0);
    for chunk in row.chunks(LANES) {
        let values = load(simd, chunk, 0.0);
        squares = values.mul_add(values, squares);
    }
    let scale = (squares.reduce_sum() / row.len() as f32 + epsilon).sqrt().recip();
    for (value, weight) in row.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

/// `gate_up` is twice as wide as `out`.
#[inline(always)]
pub(crate) fn activate<S: Simd>(simd: S, activation: Activation, gate_up: &[f32], out: &mut [f32]) {
    match activation {
        Activation::Swiglu => swiglu(simd, gate_up, out),
        Activation::Geglu => geglu(simd, gate_up, out),
        Activation::ClampedSwiglu { alpha, limit } => clamped_swiglu(gate_up, alpha, limit, out),
    }
}

#[inline(always)]
fn swiglu<S: Simd>(simd: S, gate_up: &[f32], out: &mut [f32]) {
    let (gates, ups) = gate_up.split_at(out.len());
    for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
        let gate = load(simd, gate, 0.0);
        store(gate / (exp(-gate) + 1.0) * load(simd, up, 0.0), out);
    }
}

/// GELU's tanh approximation is `x * (1 + tanh(u)) / 2`, which equals `x * sigmoid(2u)`.
#[inline(always)]
fn geglu<S: Simd>(simd: S, gate_up: &[f32], out: &mut [f32]) {
    const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = 0.044_715;
    let (gates, ups) = gate_up.split_at(out.len());
    for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
        let gate = load(simd, gate, 0.0);
        let u = (gate + gate * gate * gate * CUBIC) * SQRT_2_OVER_PI;
        store(gate / (exp(u * -2.0) + 1.0) * load(simd, up, 0.0), out);
    }
}

fn clamped_swiglu(gate_up: &[f32], alpha: f32, limit: f32, out: &mut [f32]) {
    for (out, &[gate, up]) in out.iter_mut().zip(gate_up.as_chunks().0) {
        let gate = gate.clamp(f32::NEG_INFINITY, limit);
        let up = up.clamp(-limit, limit);
        *out = gate / (1.0 + (-alpha * gate).exp()) * (up + 1.0);
    }
}
