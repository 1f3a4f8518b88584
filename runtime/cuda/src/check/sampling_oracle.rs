//! What a sampler may answer, worked out by sorting.

use anyhow::{Context, Result, bail, ensure};
use inferrum_engine::{LogitRow, Logprobs, Penalties, Sample, Sampling, Step, TokenId};

use crate::abi::IN_PROMPT;

/// How far outside a token's share of the whole weight its draw may lie.
const DRAW_ERROR: f64 = 1e-4;
const LOGPROB_ERROR: f64 = 1e-3;

pub(super) struct Expected {
    /// Each token's probability of being drawn. Absent if there is to be no sample.
    shares: Option<Vec<f64>>,
    logprobs: Vec<f64>,
    /// Absent if no logprobs are asked for.
    likeliest: Option<Vec<usize>>,
}

impl Expected {
    /// `counts` are the token counts of the row's slot.
    pub fn of(logits: &[f32], step: &Step, row: &LogitRow, counts: &[u32]) -> Self {
        let scores = processed(logits, step, row, counts);
        let has_answer = logits.iter().all(|logit| logit.is_finite())
            && scores.iter().any(|score| score.is_finite());
        let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let logprobs: Vec<f64> = logits.iter().map(|&logit| f64::from(logit) - log_sum).collect();
        let likeliest = |count: u8| likeliest_first(&logprobs, count.into());
        let shares = || match row.target {
            Some(target) => {
                (0..).take(logits.len()).map(|token| f64::from(token == target)).collect()
            }
            None => distribution(&scores, row.sampling),
        };
        Self {
            shares: has_answer.then(shares),
            likeliest: row.sampling.logprobs.map(likeliest),
            logprobs,
        }
    }

    pub fn judge(&self, got: Option<Sample>, draw: f64) -> Result<()> {
        let (Sample { token, logprobs }, shares) = match (got, &self.shares) {
            (Some(sample), Some(shares)) => (sample, shares),
            (None, None) => return Ok(()),
            (got, _) => bail!("the result is {got:?}"),
        };
        // Tokens lie along the draw in the order of their ids.
        let share =
            *shares.get(token as usize).with_context(|| format!("there is no token {token}"))?;
        let start: f64 = shares[..token as usize].iter().sum();
        ensure!(
            share > 0.0 && (start - DRAW_ERROR..start + share + DRAW_ERROR).contains(&draw),
            "a draw of {draw:.5} gave the token {token}, which has {share:.5} from {start:.5} on"
        );

        let top = |logprobs: &Logprobs| logprobs.top.iter().map(|top| top.0 as usize).collect();
        ensure!(logprobs.as_ref().map(top) == self.likeliest, "the logprobs are {logprobs:?}");
        let Some(Logprobs { chosen, top }) = logprobs else { return Ok(()) };
        for (token, got) in top.into_iter().chain([(token, chosen)]) {
            let wanted = self.logprobs[token as usize];
            ensure!(
                (f64::from(got) - wanted).abs() < LOGPROB_ERROR,
                "the logprob of {token} is {got}, not {wanted}"
            );
        }
        Ok(())
    }
}

fn processed(logits: &[f32], step: &Step, row: &LogitRow, counts: &[u32]) -> Vec<f64> {
    let Some(processors) = &row.processors else {
        return logits.iter().map(|&logit| logit.into()).collect();
    };
    let Penalties { repetition, presence, frequency } = processors.penalties;
    let score = |(token, &logit): (TokenId, &f32)| {
        if processors
            .mask
            .is_some_and(|start| step.masks[start + token as usize / 32] >> (token % 32) & 1 == 0)
        {
            return f64::NEG_INFINITY;
        }
        let mut biases = step.biases[processors.biases.clone()].iter();
        let bias = biases.find(|entry| entry.token == token).map_or(0.0, |entry| entry.bias);
        let count = if processors.penalties.are_set() { counts[token as usize] } else { 0 };
        let times = count & !IN_PROMPT;
        let mut score = logit + bias;
        if count != 0 {
            score *= if score > 0.0 { repetition.recip() } else { repetition };
        }
        f64::from(score - presence * times.min(1) as f32 - frequency * times as f32)
    };
    (0..).zip(logits).map(score).collect()
}

/// Only so many, or all. Sorting a whole vocabulary takes too long for every start.
fn likeliest_first(scores: &[f64], count: usize) -> Vec<usize> {
    let by_score =
        |&a: &usize, &b: &usize| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b));
    let mut order: Vec<usize> = (0..scores.len()).collect();
    if count < order.len() {
        order.select_nth_unstable_by(count, by_score);
        order.truncate(count);
    }
    order.sort_unstable_by(by_score);
    order
}

/// Each token's probability of being drawn.
fn distribution(scores: &[f64], sampling: Sampling) -> Vec<f64> {
    let without_top_k = if sampling.top_p < 1.0 { usize::MAX } else { 1 };
    let order = likeliest_first(
        scores,
        if sampling.top_k > 0 { sampling.top_k as usize } else { without_top_k },
    );
    if sampling.temperature == 0.0 {
        return (0..scores.len()).map(|token| f64::from(token == order[0])).collect();
    }
    let weight = |score: &f64| ((score - scores[order[0]]) / f64::from(sampling.temperature)).exp();
    let mut weights: Vec<f64> = scores.iter().map(weight).collect();
    let cut_below = |weights: &mut [f64], lowest: f64| {
        weights.iter_mut().filter(|weight| **weight < lowest).for_each(|weight| *weight = 0.0);
    };
    cut_below(&mut weights, sampling.min_p.into());
    if let Some(&last) = order.get((sampling.top_k as usize).wrapping_sub(1)) {
        let lowest = weights[last];
        cut_below(&mut weights, lowest);
    }
    let mut missing = f64::from(sampling.top_p) * weights.iter().sum::<f64>();
    let last = order.iter().map(|&token| weights[token]).find(|weight| {
        missing -= weight;
        missing <= 0.0
    });
    cut_below(&mut weights, last.filter(|_| sampling.top_p < 1.0).unwrap_or(0.0));
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}
