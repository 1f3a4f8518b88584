//! Draws a token from a row of logits.

use std::cell::RefCell;
use std::cmp::Ordering;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use inferrum_engine::{Logprobs, Sample, Sampling, TokenId};

use crate::simd::{Isa, LANES, exp, load};

/// A token with its logit, or later with its weight.
type Candidate = (TokenId, f32);

thread_local! {
    /// Grows to the vocabulary once, so that steps do not allocate it.
    static CANDIDATES: RefCell<Vec<Candidate>> = const { RefCell::new(Vec::new()) };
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
        Some(scores) => {
            (scores, scores.iter().copied().reduce(f32::max).filter(|max| max.is_finite())?)
        }
        None => (logits, max),
    };
    CANDIDATES.with_borrow_mut(|candidates| {
        let token = if sampling.temperature == 0.0 {
            scores.iter().position(|&score| score == max_score)? as TokenId
        } else {
            collect(scores, (sampling.top_k > 0).then_some(sampling.top_k as usize), candidates);
            for (_, value) in candidates.iter_mut() {
                *value = ((*value - max_score) / sampling.temperature).exp();
            }
            if sampling.min_p > 0.0 {
                candidates.retain(|&(_, weight)| weight >= sampling.min_p);
            }
            keep_nucleus(candidates, sampling.top_p);
            pick(candidates, sampling.draw(position))?
        };
        Some(with_logprobs(isa, logits, max, token, sampling, candidates))
    })
}

/// The same for a token that is given.
pub(crate) fn score(
    isa: Isa,
    logits: &[f32],
    token: TokenId,
    sampling: &Sampling,
) -> Option<Sample> {
    let max = dispatch!(isa.level, simd => finite_max(simd, logits))?;
    CANDIDATES.with_borrow_mut(|room| Some(with_logprobs(isa, logits, max, token, sampling, room)))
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
        collect(logits, Some(count.into()), candidates);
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

/// Lists the `limit` likeliest tokens in order, or without a limit all of them as they come.
fn collect(logits: &[f32], limit: Option<usize>, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    candidates.extend((0..).zip(logits.iter().copied()));
    let Some(limit) = limit else { return };
    if limit < candidates.len() {
        candidates.select_nth_unstable_by(limit, likeliest_first);
        candidates.truncate(limit);
    }
    candidates.sort_unstable_by(likeliest_first);
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// Keeps the fewest of the likeliest candidates that have `top_p` of the weight.
fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f32) {
    if top_p >= 1.0 {
        return;
    }
    let total = total(candidates);
    let wanted = f64::from(top_p) * total;
    // Those below this together weigh less than what is to be cut. Most are, and need no sorting.
    let floor = (total - wanted) / candidates.len() as f64;
    candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
    candidates.sort_unstable_by(likeliest_first);
    let mut kept = 0.0;
    let last = candidates.iter().position(|&(_, weight)| {
        kept += f64::from(weight);
        kept >= wanted
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

/// The candidate at `draw`, in [0, 1), of the way through their weights.
fn pick(candidates: &[Candidate], draw: f32) -> Option<TokenId> {
    let target = f64::from(draw) * total(candidates);
    let mut passed = 0.0;
    let picked = candidates.iter().find(|&&(_, weight)| {
        passed += f64::from(weight);
        passed > target
    });
    picked.map(|&(token, _)| token)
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
