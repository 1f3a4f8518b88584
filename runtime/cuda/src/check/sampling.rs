//! The sampler, with each of its cuts and logits processors.

use anyhow::{Context, Result, ensure};
use inferrum_engine::{
    Input, LogitRow, Penalties, RowProcessors, Sampling, Step, TokenEntry, TokenId, mask_words,
};
use inferrum_model::{Kernels, Loader, Rows};

use super::harness::{Depth, Harness, SLOTS, noise};
use super::sampling_oracle::Expected;
use crate::abi::Sampled;

const PEAKS: usize = 24;
/// How often each case is drawn. A wrong cut changes only some of the draws.
const DRAWS: u64 = 8;

const GREEDY: Sampling = Sampling::GREEDY;
const WARM: Sampling = Sampling { temperature: 1.0, ..GREEDY };

#[derive(Debug, Clone, Copy)]
enum Logits {
    /// All the weight is on a few tokens, whose logits do not depend on the vocabulary. So neither
    /// does how close a cut comes to going the other way.
    Peaked,
    /// On both sides of zero, with many ties.
    Flat,
    /// The same, but so high that their exponentials are beyond f32.
    High,
    /// One is this.
    With(f32),
}

#[derive(Debug, Clone, Copy)]
enum Processing {
    None,
    /// A mask, a bias and penalties, after a last sample that is this peak.
    After(usize),
    MaskAll,
    /// No logits processor, and this peak is to be reported whatever is drawn.
    Target(usize),
}

type Case = (Logits, Processing, Sampling);

const QUICK: &[Case] = &[
    (Logits::Flat, Processing::None, Sampling { logprobs: Some(3), ..GREEDY }),
    (Logits::Flat, Processing::None, WARM),
    (Logits::Peaked, Processing::None, Sampling { temperature: 1.5, top_k: 9, top_p: 0.8, ..WARM }),
    (Logits::Peaked, Processing::After(1), Sampling { min_p: 0.3, logprobs: Some(0), ..WARM }),
    (Logits::Peaked, Processing::Target(5), Sampling { logprobs: Some(1), ..GREEDY }),
    (Logits::With(f32::NAN), Processing::None, WARM),
];

const THOROUGH: &[Case] = &[
    (Logits::High, Processing::None, Sampling { logprobs: Some(1), ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { temperature: 0.6, logprobs: Some(20), ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { temperature: 1e-40, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { temperature: 2.0, top_k: 2, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { top_k: u32::MAX, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { top_p: 0.0, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { top_p: 0.5, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { min_p: 1.0, ..WARM }),
    (Logits::Peaked, Processing::None, Sampling { min_p: 0.2, top_p: 0.7, ..WARM }),
    (Logits::Flat, Processing::None, Sampling { top_k: 50, logprobs: Some(20), ..WARM }),
    (Logits::Flat, Processing::None, Sampling { top_k: 7000, top_p: 0.9, ..WARM }),
    (Logits::Peaked, Processing::After(1), Sampling { logprobs: Some(2), ..WARM }),
    (Logits::Peaked, Processing::After(3), WARM),
    (Logits::Peaked, Processing::After(3), GREEDY),
    (Logits::Peaked, Processing::MaskAll, WARM),
    (Logits::With(f32::INFINITY), Processing::None, GREEDY),
    (Logits::With(f32::NEG_INFINITY), Processing::None, WARM),
];

/// The token with the `rank`th highest logit of a peaked row.
fn peak(rank: usize, vocab: usize) -> TokenId {
    (vocab - 1 - rank * 7 % PEAKS * vocab / PEAKS) as TokenId
}

impl Logits {
    fn values(self, vocab: usize) -> Vec<f32> {
        let mut logits: Vec<f32> =
            noise(8, vocab, 24.0).into_iter().map(|value| value.round() as f32 / 8.0).collect();
        match self {
            Self::Flat => {}
            Self::High => logits.iter_mut().for_each(|logit| *logit += 200.0),
            Self::With(value) => logits[vocab * 2 / 3] = value,
            Self::Peaked => {
                logits.iter_mut().for_each(|logit| *logit -= 80.0);
                for rank in (0..PEAKS).rev() {
                    logits[peak(rank, vocab) as usize] = 1.1 - 0.25 * rank as f32;
                }
            }
        }
        logits
    }
}

/// Adds the case's row to the step. Its slot counts down from the last.
fn add_case(
    step: &mut Step,
    (_, processing, sampling): Case,
    vocab: usize,
    last_samples: &mut [u32],
) {
    let row = step.logit_rows.len();
    let mask = Some(step.masks.len());
    let slot = (SLOTS - 1 - row) as u32;
    let processors = match processing {
        Processing::None | Processing::Target(_) => None,
        Processing::MaskAll => {
            step.masks.extend(vec![0; mask_words(vocab)]);
            Some(RowProcessors { mask, ..RowProcessors::default() })
        }
        Processing::After(rank) => {
            step.inputs[row] = Input::LastSample(slot);
            last_samples[slot as usize] = peak(rank, vocab);
            let mut words = vec![u32::MAX; mask_words(vocab)];
            let banned = peak(0, vocab);
            words[banned as usize / 32] ^= 1 << (banned % 32);
            step.masks.extend(words);
            let first = step.token_entries.len();
            for (rank, bias, in_prompt, times_generated) in
                [(1, 0.0, false, 1), (2, 0.0, true, 0), (9, 1.5, true, 0), (12, 1.0, false, 0)]
            {
                let token = peak(rank, vocab);
                if step.token_entries[first..].iter().all(|entry| entry.token != token) {
                    step.token_entries.push(TokenEntry { token, bias, in_prompt, times_generated });
                }
            }
            let penalties = Penalties { repetition: 3.0, presence: 0.4, frequency: 0.6 };
            Some(RowProcessors { mask, token_entries: first..step.token_entries.len(), penalties })
        }
    };
    let target =
        if let Processing::Target(rank) = processing { Some(peak(rank, vocab)) } else { None };
    step.logit_rows.push(LogitRow { row, slot, sampling, processors, target });
}

pub(super) fn sample(harness: &mut Harness) -> Result<()> {
    let cases = match harness.depth {
        Depth::Quick => QUICK.to_vec(),
        Depth::Thorough => [QUICK, THOROUGH].concat(),
    };
    let vocab = harness.specs.vocab_size;
    let buffer = harness.loader.f32_buffer(Rows::Logits, vocab)?;
    let logits: Vec<_> = cases.iter().map(|case| case.0.values(vocab)).collect();
    // What pads a row would win, if it were read.
    let padding = vec![99.0; buffer.width - vocab];
    let rows: Vec<f32> =
        logits.iter().flat_map(|row| row.iter().chain(&padding)).copied().collect();
    harness.kernels.stream.write(&rows, &buffer.memory)?;

    let mut step = harness.step_of(&[(0, cases.len())]);
    let mut last_samples = [0; SLOTS];
    cases.iter().for_each(|&case| add_case(&mut step, case, vocab, &mut last_samples));
    let expect = |(logits, row): (&Vec<f32>, _)| Expected::of(logits, &step, row, &last_samples);
    let expected: Vec<_> = logits.iter().zip(&step.logit_rows).map(expect).collect();

    for seed in 0..DRAWS {
        step.logit_rows.iter_mut().for_each(|row| row.sampling.seed = seed);
        harness.set_step(&step)?;
        harness.kernels.stream.write(&last_samples, &harness.kernels.last_samples)?;
        harness.kernels.sample(&buffer)?;

        let results =
            harness.kernels.stream.read::<Sampled>(&harness.kernels.results, 0..cases.len())?;
        let mut wanted = last_samples;
        for (index, row) in step.logit_rows.iter().enumerate() {
            let got = results[index].decode();
            if row.target.is_none() {
                wanted[row.slot as usize] = got.as_ref().map_or(0, |sample| sample.token);
            }
            let draw = row.sampling.draw(step.positions[index]).into();
            expected[index].judge(got, draw).with_context(|| format!("with {:?}", cases[index]))?;
        }
        let kept = harness.kernels.stream.read::<u32>(&harness.kernels.last_samples, 0..SLOTS)?;
        ensure!(kept == wanted, "the slots' last samples are {kept:?}, not {wanted:?}");
    }
    Ok(())
}
