//! Applies a row's grammar mask, logit biases and penalties.

use inferrum_engine::{LogitBias, Penalties, RowProcessors, Step};

use crate::token_counts::TokenCounts;

/// `counts` are those of the row's slot.
pub(crate) fn process(
    logits: &[f32],
    processors: &RowProcessors,
    step: &Step,
    counts: &TokenCounts,
) -> Vec<f32> {
    let mut scores = logits.to_vec();
    if let Some(start) = processors.mask {
        for (scores, word) in scores.chunks_mut(u32::BITS as usize).zip(&step.masks[start..]) {
            let masked = scores.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
            masked.for_each(|(_, score)| *score = f32::NEG_INFINITY);
        }
    }
    for &LogitBias { token, bias } in &step.biases[processors.biases.clone()] {
        scores[token as usize] += bias;
    }
    if processors.penalties.are_set() {
        penalize(&mut scores, processors.penalties, counts);
    }
    scores
}

fn penalize(scores: &mut [f32], penalties: Penalties, counts: &TokenCounts) {
    let Penalties { repetition, presence, frequency } = penalties;
    for (token, times_generated) in counts.occurred() {
        let score = &mut scores[token];
        *score = if *score > 0.0 { *score / repetition } else { *score * repetition };
        if times_generated > 0 {
            *score -= presence + frequency * times_generated as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PENALTIES: Penalties = Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 };

    #[test]
    fn each_processor_changes_its_own_token_and_a_bias_comes_before_the_penalties() {
        let biases = [0, 3].map(|token| LogitBias { token, bias: 1.0 }).into();
        let step = Step { biases, masks: vec![0, 0b01111], ..Step::default() };
        let processors =
            RowProcessors { mask: Some(1), biases: 0..2, penalties: PENALTIES, history: None };
        let scores = |counts: &_| process(&[4.0, -4.0, 4.0, 4.0, 4.0], &processors, &step, counts);
        let mut counts = TokenCounts::new(5, &[1, 2, 1], &[2, 2]);
        assert_eq!(scores(&counts), [5.0, -8.0, 1.0, 5.0, f32::NEG_INFINITY]);
        counts.count_generated(2);
        counts.count_generated(3);
        assert_eq!(scores(&counts), [5.0, -8.0, 0.75, 1.75, f32::NEG_INFINITY]);
    }
}
