//! Applies a row's grammar mask, logit biases and penalties.

use inferrum_engine::{Penalties, RowProcessors, Step, TokenEntry, TokenId};

/// `last_sample` is the row's input if the host has not seen it yet. The step's entries do not count
/// that token, so it is counted here.
pub(crate) fn process(
    logits: &[f32],
    processors: &RowProcessors,
    step: &Step,
    last_sample: Option<TokenId>,
) -> Vec<f32> {
    let mut scores = logits.to_vec();
    if let Some(start) = processors.mask {
        for (scores, word) in scores.chunks_mut(u32::BITS as usize).zip(&step.masks[start..]) {
            let masked = scores.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
            masked.for_each(|(_, score)| *score = f32::NEG_INFINITY);
        }
    }
    let listed = &step.token_entries[processors.token_entries.clone()];
    let unlisted = last_sample.filter(|&token| listed.iter().all(|entry| entry.token != token));
    let unlisted = unlisted.map(|token| TokenEntry { token, ..TokenEntry::default() });
    for mut entry in listed.iter().copied().chain(unlisted) {
        entry.times_generated += u32::from(last_sample == Some(entry.token));
        apply(&mut scores[entry.token as usize], entry, processors.penalties);
    }
    scores
}

fn apply(score: &mut f32, entry: TokenEntry, penalties: Penalties) {
    let TokenEntry { bias, in_prompt, times_generated, .. } = entry;
    let Penalties { repetition, presence, frequency } = penalties;
    *score += bias;
    if in_prompt || times_generated > 0 {
        *score = if *score > 0.0 { *score / repetition } else { *score * repetition };
    }
    if times_generated > 0 {
        *score -= presence + frequency * times_generated as f32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_processor_changes_its_own_token_and_the_last_sample_counts() {
        let entry = |token, bias, in_prompt, times_generated| TokenEntry {
            token,
            bias,
            in_prompt,
            times_generated,
        };
        let token_entries =
            vec![entry(0, 1.0, false, 0), entry(1, 0.0, true, 0), entry(2, 0.0, false, 2)];
        let step = Step { token_entries, masks: vec![0, 0b01111], ..Step::default() };
        let penalties = Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 };
        let processors = RowProcessors { mask: Some(1), token_entries: 0..3, penalties };
        let after = |last| process(&[4.0, -4.0, 4.0, 4.0, 4.0], &processors, &step, last);
        assert_eq!(after(None), [5.0, -8.0, 1.0, 4.0, f32::NEG_INFINITY]);
        assert_eq!(after(Some(2)), [5.0, -8.0, 0.75, 4.0, f32::NEG_INFINITY]);
        assert_eq!(after(Some(3)), [5.0, -8.0, 1.0, 1.25, f32::NEG_INFINITY]);
    }
}
