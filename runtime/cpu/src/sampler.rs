//! Draws a token from a row of logits.

use std::cell::RefCell;
use std::cmp::Ordering;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use inferrum_engine::{Logprobs, Sample, Sampling, TokenId};

use crate::simd::{Isa, LANES, exp, load, store};

/// A token with its logit, or later with its weight.
type Candidate = (TokenId, f32);

/// A draw passes over the weights this many at a time, until it is near its token.
const RUN: usize = 256;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Grows to the vocabulary once, so that steps do not allocate it.
#[derive(Default)]
struct Scratch {
    candidates: Vec<Candidate>,
    weights: Vec<f32>,
}

/// Draws from `processed` if there is such a row, and reports the logprobs of `logits`. `None` if any
/// logit is not finite, or if the logits processors leave no token.
pub(crate) fn sample(
    isa: Isa,
    logits: &[f32],
    processed: Option<&[f32]>,
    sampling: &Sampling,
    position: u32,
) -> Option<Sample> {
    let max = dispatch!(isa.level, simd => finite_max(simd, logits))?;
    let (scores, max_score) = match processed {
        Some(scores) => (scores, dispatch!(isa.level, simd => highest(simd, scores))),
        None => (logits, max),
    };
    if !max_score.is_finite() {
        return None;
    }
    SCRATCH.with_borrow_mut(|scratch| {
        let token = dispatch!(isa.level, simd => match sampling.temperature {
            0.0 => first_with(simd, scores, max_score),
            _ => draw(simd, scores, max_score, sampling, sampling.draw(position), scratch),
        })?;
        Some(with_logprobs(isa, logits, max, token, sampling, &mut scratch.candidates))
    })
}

#[inline(always)]
fn first_with<S: Simd>(simd: S, scores: &[f32], wanted: f32) -> Option<TokenId> {
    for (first, chunk) in (0..).step_by(LANES).zip(scores.chunks(LANES)) {
        let matches = load(simd, chunk, f32::NAN).simd_eq(wanted).to_bitmask();
        if matches != 0 {
            return Some(first + matches.trailing_zeros());
        }
    }
    None
}

/// Applies the temperature, top-k, min-p and top-p, in that order. `share` is in [0, 1).
#[inline(always)]
fn draw<S: Simd>(
    simd: S,
    scores: &[f32],
    max: f32,
    sampling: &Sampling,
    share: f32,
    Scratch { candidates, weights }: &mut Scratch,
) -> Option<TokenId> {
    let &Sampling { temperature, top_k, min_p, top_p, .. } = sampling;
    let whole = if top_k > 0 {
        likeliest(simd, scores, top_k as usize, candidates);
        for (_, value) in candidates.iter_mut() {
            *value = ((*value - max) / temperature).exp();
        }
        candidates.retain(|&(_, weight)| weight >= min_p);
        total(candidates)
    } else {
        weights.resize(scores.len(), 0.0);
        for (chunk, out) in scores.chunks(LANES).zip(weights.chunks_mut(LANES)) {
            let weights = exp((load(simd, chunk, max) - max) / temperature);
            store(weights.simd_ge(min_p).select(weights, f32x16::splat(simd, 0.0)), out);
        }
        let whole = sum(weights);
        if top_p >= 1.0 {
            return pick_from_all(weights, f64::from(share) * whole);
        }
        // Those below this together weigh less than what is to be cut. Most are, and need no sorting.
        let floor = f64::from(1.0 - top_p) * whole / weights.len() as f64;
        candidates.clear();
        push_at_least(simd, 0, weights, (floor as f32).next_down(), candidates);
        candidates.sort_unstable_by(likeliest_first);
        whole
    };
    if top_p < 1.0 {
        keep_nucleus(candidates, f64::from(top_p) * whole);
    }
    pick(candidates.iter().copied(), 0.0, f64::from(share) * total(candidates))
}

/// The same for a token that is given.
pub(crate) fn score(
    isa: Isa,
    logits: &[f32],
    token: TokenId,
    sampling: &Sampling,
) -> Option<Sample> {
    let max = dispatch!(isa.level, simd => finite_max(simd, logits))?;
    SCRATCH.with_borrow_mut(|Scratch { candidates, .. }| {
        Some(with_logprobs(isa, logits, max, token, sampling, candidates))
    })
}

fn with_logprobs(
    isa: Isa,
    logits: &[f32],
    max: f32,
    token: TokenId,
    sampling: &Sampling,
    candidates: &mut Vec<Candidate>,
) -> Sample {
    let logprobs = sampling.logprobs.map(|count| {
        let log_sum = dispatch!(isa.level, simd => sum_of_exp(simd, logits, max)).ln();
        let logprob = |logit: f32| logit - max - log_sum;
        dispatch!(isa.level, simd => likeliest(simd, logits, count.into(), candidates));
        let top = candidates.iter().map(|&(token, logit)| (token, logprob(logit))).collect();
        Logprobs { chosen: logprob(logits[token as usize]), top }
    });
    Sample { token, logprobs }
}

#[inline(always)]
fn finite_max<S: Simd>(simd: S, logits: &[f32]) -> Option<f32> {
    let mut max = f32x16::splat(simd, f32::MIN);
    // Zero times a finite number is zero; times any other, NaN.
    let mut zeros = f32x16::splat(simd, 0.0);
    for chunk in logits.chunks(LANES) {
        let values = load(simd, chunk, f32::MIN);
        max = max.max(values);
        zeros += values * 0.0;
    }
    (zeros.reduce_sum() == 0.0).then_some(max.reduce_max())
}

#[inline(always)]
fn highest<S: Simd>(simd: S, scores: &[f32]) -> f32 {
    let mut max = f32x16::splat(simd, f32::NEG_INFINITY);
    for chunk in scores.chunks(LANES) {
        max = max.max_precise(load(simd, chunk, f32::NEG_INFINITY));
    }
    max.reduce_max()
}

#[inline(always)]
fn sum_of_exp<S: Simd>(simd: S, logits: &[f32], max: f32) -> f32 {
    let mut sum = f32x16::splat(simd, 0.0);
    for chunk in logits.chunks(LANES) {
        sum += exp(load(simd, chunk, f32::NEG_INFINITY) - max);
    }
    sum.reduce_sum()
}

/// Of equals, the lower index comes first.
pub(crate) fn likeliest_first<I: Ord>(a: &(I, f32), b: &(I, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Lists the `limit` likeliest tokens in order. The lowest of those so far rules out most others.
#[inline(always)]
fn likeliest<S: Simd>(simd: S, logits: &[f32], limit: usize, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    let mut floor = f32::NEG_INFINITY;
    for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        push_at_least(simd, first, run, floor, candidates);
        if candidates.len() / 2 > limit {
            floor = candidates.select_nth_unstable_by(limit, likeliest_first).1.1;
            candidates.truncate(limit);
        }
    }
    candidates.sort_unstable_by(likeliest_first);
    candidates.truncate(limit);
}

/// Adds those of `values` that reach `floor`. The first of them belongs to the token `first`.
#[inline(always)]
fn push_at_least<S: Simd>(
    simd: S,
    first: TokenId,
    values: &[f32],
    floor: f32,
    out: &mut Vec<Candidate>,
) {
    for (first, chunk) in (first..).step_by(LANES).zip(values.chunks(LANES)) {
        let mut lanes = load(simd, chunk, f32::NAN).simd_ge(floor).to_bitmask();
        while lanes != 0 {
            let lane = lanes.trailing_zeros();
            out.push((first + lane, chunk[lane as usize]));
            lanes &= lanes - 1;
        }
    }
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The sum is kept in parts, which lets the compiler use vectors.
#[inline(always)]
fn sum(weights: &[f32]) -> f64 {
    let mut parts = [0.0; LANES];
    let (chunks, rest) = weights.as_chunks::<LANES>();
    for chunk in chunks {
        for (part, &weight) in parts.iter_mut().zip(chunk) {
            *part += f64::from(weight);
        }
    }
    parts.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

/// Keeps the fewest of the sorted candidates that together weigh `wanted`.
fn keep_nucleus(candidates: &mut Vec<Candidate>, wanted: f64) {
    let mut kept = 0.0;
    let last = candidates.iter().position(|&(_, weight)| {
        kept += f64::from(weight);
        kept >= wanted
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

/// The candidate whose weight takes the sum, which starts at `passed`, beyond `target`.
fn pick(
    mut candidates: impl Iterator<Item = Candidate>,
    mut passed: f64,
    target: f64,
) -> Option<TokenId> {
    let picked = candidates.find(|&(_, weight)| {
        passed += f64::from(weight);
        passed > target
    });
    picked.map(|(token, _)| token)
}

#[inline(always)]
fn pick_from_all(weights: &[f32], target: f64) -> Option<TokenId> {
    let (mut first, mut passed) = (0, 0.0);
    for run in weights.chunks(RUN) {
        let after = passed + sum(run);
        if after > target {
            break;
        }
        (first, passed) = (first + run.len(), after);
    }
    pick((first as TokenId..).zip(weights[first..].iter().copied()), passed, target)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.05, 0.4, 0.1, 0.3, 0.15];
    const WARM: Sampling = Sampling { temperature: 1.0, seed: 7, ..Sampling::GREEDY };

    fn draw(sampling: Sampling, position: u32) -> Sample {
        sample(Isa::best(), &PROBABILITIES.map(|p| p.ln() + 3.0), None, &sampling, position)
            .unwrap()
    }

    #[test]
    fn tokens_are_drawn_as_often_as_their_share_of_what_is_kept() {
        const DRAWS: u32 = 40_000;
        for (sampling, weights) in [
            (WARM, PROBABILITIES),
            (Sampling::GREEDY, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { temperature: 0.5, ..WARM }, PROBABILITIES.map(|p| p * p)),
            (Sampling { temperature: 1e-40, ..WARM }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { top_k: 2, ..WARM }, [0.0, 0.4, 0.0, 0.3, 0.0]),
            (Sampling { top_k: 9, ..WARM }, PROBABILITIES),
            (Sampling { top_p: 0.8, ..WARM }, [0.0, 0.4, 0.0, 0.3, 0.15]),
            (Sampling { top_p: 0.0, ..WARM }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { min_p: 0.3, ..WARM }, [0.0, 0.4, 0.0, 0.3, 0.15]),
            (Sampling { min_p: 1.0, ..WARM }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling { min_p: 0.3, temperature: 0.5, ..WARM }, [0.0, 0.16, 0.0, 0.09, 0.0]),
            // Top-p is a share of what top-k left.
            (Sampling { top_k: 3, top_p: 0.8, ..WARM }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        ] {
            let mut counts = [0_u32; 5];
            (0..DRAWS).for_each(|position| counts[draw(sampling, position).token as usize] += 1);
            for (count, weight) in counts.into_iter().zip(weights) {
                let share = weight / weights.iter().sum::<f32>();
                let deviation = (share * (1.0 - share) / DRAWS as f32).sqrt();
                let error = (count as f32 / DRAWS as f32 - share).abs();
                assert!(error <= 4.0 * deviation, "{sampling:?} drew {counts:?}");
            }
        }
    }

    /// The definition, one token at a time.
    fn scalar_draw(logits: &[f32], sampling: &Sampling, position: u32) -> Option<TokenId> {
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let mut kept = Vec::from_iter((0..).zip(logits.iter().copied()));
        if sampling.top_k > 0 || sampling.top_p < 1.0 {
            kept.sort_by(likeliest_first);
        }
        if sampling.top_k > 0 {
            kept.truncate(sampling.top_k as usize);
        }
        kept.iter_mut().for_each(|(_, it)| *it = ((*it - max) / sampling.temperature).exp());
        kept.retain(|&(_, weight)| weight >= sampling.min_p);
        if sampling.top_p < 1.0 {
            let wanted = f64::from(sampling.top_p) * total(&kept);
            keep_nucleus(&mut kept, wanted);
        }
        pick(kept.iter().copied(), 0.0, f64::from(sampling.draw(position)) * total(&kept))
    }

    #[test]
    fn a_seed_draws_what_the_scalar_definition_does() {
        // Many logits are equal, and the vocabulary is no multiple of a vector.
        let logit = |token: u32| (token.wrapping_mul(2_654_435_761) >> 22) as f32 / 100.0;
        let logits = Vec::from_iter((0..3001).map(logit));
        let masked =
            Vec::from_iter(logits.iter().map(|&it| if it > 0.3 { f32::NEG_INFINITY } else { it }));
        for sampling in [
            WARM,
            Sampling { temperature: 0.3, min_p: 0.01, ..WARM },
            Sampling { top_p: 0.9, ..WARM },
            Sampling { top_p: 0.5, min_p: 0.2, temperature: 2.0, ..WARM },
            Sampling { top_k: 40, top_p: 0.95, ..WARM },
            Sampling { top_k: 700, ..WARM },
            Sampling { top_k: u32::MAX, ..WARM },
        ] {
            for (position, scores) in (0..600).zip([&logits, &masked].into_iter().cycle()) {
                for isa in Isa::available() {
                    let got =
                        sample(isa, &logits, Some(scores), &sampling, position).map(|it| it.token);
                    assert_eq!(got, scalar_draw(scores, &sampling, position), "{sampling:?}");
                }
            }
        }
    }

    #[test]
    fn logprobs_are_those_of_the_model_whatever_the_temperature() {
        let Sample { token, logprobs } =
            draw(Sampling { temperature: 3.0, logprobs: Some(3), ..WARM }, 0);
        let Logprobs { chosen, top } = logprobs.unwrap();
        assert_eq!(top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 3, 4]);
        for (token, logprob) in top.into_iter().chain([(token, chosen)]) {
            assert!((logprob.exp() - PROBABILITIES[token as usize]).abs() < 1e-6);
        }
    }

    #[test]
    fn one_non_finite_logit_gives_no_sample() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for index in [0, 18] {
                let mut logits = [1.0; 19];
                logits[index] = bad;
                assert_eq!(sample(Isa::best(), &logits, None, &WARM, 0), None);
            }
        }
    }
}
