//! Routing and the grouped GEMMs, on one rank's shard of the experts.

use anyhow::{Context, Result};
use half::bf16;
use inferrum_model::{Activation, Kernels, Loader, MoeSpec, Rows};

use super::harness::{Depth, Harness, PADDING, dot, for_each_spec, narrow, noise};
use crate::driver::DeviceMemory;
use crate::operations::{Matrix, Moe};

/// The activations and the results are rounded to bf16, and are about 1 in size.
const MOE_ERROR: f64 = 0.02;
/// Only so many experts differ, which spares the CPU the time to draw the rest.
const DISTINCT: usize = 3;
/// A real expert is too large to draw at every start. All but this many of its units and of its
/// outputs are then zero.
const QUICK_ROWS: usize = 16;

/// Where the `index`th of `count` things goes among `places`: evenly, up to the very last.
fn spread(index: usize, count: usize, places: usize) -> usize {
    (index + 1) * places / count - 1
}

fn spread_out(values: &[f64], places: usize) -> Vec<f64> {
    let mut wide = vec![0.0; places];
    values
        .iter()
        .enumerate()
        .for_each(|(index, &value)| wide[spread(index, values.len(), places)] = value);
    wide
}

/// The rows and columns of a matrix that are not zero, with their biases.
struct Linear {
    rows: Vec<Vec<f64>>,
    biases: Vec<f64>,
}

impl Linear {
    fn random(seed: u64, outputs: usize, inputs: usize, has_biases: bool) -> Self {
        let weights = noise(seed, outputs * inputs, (3.0 / inputs as f32).sqrt());
        let biases = noise(!seed, outputs, f32::from(has_biases));
        Self { rows: weights.chunks(inputs).map(<[f64]>::to_vec).collect(), biases }
    }

    fn apply(&self, input: &[f64]) -> Vec<f64> {
        self.rows.iter().zip(&self.biases).map(|(row, bias)| dot(row, input) + bias).collect()
    }
}

struct Reference {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Reference {
    fn random(harness: &Harness, spec: &MoeSpec, index: usize) -> Self {
        let most = if harness.depth == Depth::Quick { QUICK_ROWS } else { usize::MAX };
        let hidden = spec.hidden_size;
        let units = spec.expert.intermediate_size.min(most);
        let linear = |part, outputs, inputs| {
            Linear::random((1000 + 3 * index + part) as u64, outputs, inputs, spec.has_biases)
        };
        Self {
            gate: linear(0, units, hidden),
            up: linear(1, units, hidden),
            down: linear(2, hidden.min(most), units),
        }
    }

    fn apply(&self, activation: Activation, input: &[f64]) -> Vec<f64> {
        let activate = |(gate, up): (f64, f64)| match activation {
            Activation::Swiglu => gate / (1.0 + (-gate).exp()) * up,
            Activation::Geglu => unreachable!("`Specs::of` refuses experts with GELU"),
            Activation::ClampedSwiglu { alpha, limit } => {
                let limit = f64::from(limit);
                let gate = gate.min(limit);
                let up = up.clamp(-limit, limit);
                gate / (1.0 + (-f64::from(alpha) * gate).exp()) * (up + 1.0)
            }
        };
        let pairs = self.gate.apply(input).into_iter().zip(self.up.apply(input));
        self.down
            .apply(&pairs.map(|pair| bf16::from_f64(activate(pair)).into()).collect::<Vec<_>>())
    }
}

/// A matrix of `count` experts that have `outputs` rows each, and its biases. `place` says where
/// row `index` of an expert's `part` goes.
fn upload(
    harness: &mut Harness,
    [count, outputs, inputs]: [usize; 3],
    parts: &[Vec<&Linear>],
    place: impl Fn(usize, usize) -> usize,
) -> Result<(Matrix, Option<DeviceMemory>)> {
    let stream = &harness.kernels.stream;
    let memory =
        DeviceMemory::new(stream.gpu(), count * outputs * inputs * 2, "the experts' check")?;
    stream.fill(&memory, 0..memory.len(), 0)?;
    let mut biases = vec![0.0; count * outputs];
    for (first, parts) in parts.iter().enumerate() {
        for (part, linear) in parts.iter().enumerate() {
            for (index, row) in
                linear.rows.iter().map(|row| narrow(&spread_out(row, inputs))).enumerate()
            {
                for expert in (first..count).step_by(DISTINCT) {
                    let place = expert * outputs
                        + place(part, spread(index, linear.rows.len(), outputs / parts.len()));
                    stream.write_at(&row, &memory, place * inputs)?;
                    biases[place] = linear.biases[index] as f32;
                }
            }
        }
    }
    Ok((Matrix { memory, outputs: count * outputs, inputs }, Some(harness.loader.vector(biases)?)))
}

fn load(
    harness: &mut Harness,
    spec: &MoeSpec,
    references: &[Reference],
    bias: &[f64],
) -> Result<Moe> {
    let count = harness.rank.experts(spec.num_experts).len();
    let hidden = spec.hidden_size;
    let inner = spec.expert.intermediate_size;
    let place = |is_up, unit| match spec.expert.activation {
        Activation::Swiglu | Activation::Geglu => is_up * inner + unit,
        Activation::ClampedSwiglu { .. } => 2 * unit + is_up,
    };
    let parts: Vec<_> = references.iter().map(|expert| vec![&expert.gate, &expert.up]).collect();
    let (gate_up, gate_up_bias) = upload(harness, [count, 2 * inner, hidden], &parts, place)?;
    let parts: Vec<_> = references.iter().map(|expert| vec![&expert.down]).collect();
    let (down, down_bias) = upload(harness, [count, hidden, inner], &parts, |_, output| output)?;
    let router_bias =
        Some(harness.loader.vector(bias.iter().map(|&value| value as f32).collect())?);
    Ok(Moe { spec: *spec, router_bias, gate_up, down, gate_up_bias, down_bias })
}

/// The chosen experts, with their weights. Of two that tie, the first wins.
fn choose(spec: &MoeSpec, logits: &[f64]) -> Vec<(usize, f64)> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    let rivals = if spec.renormalize { spec.top_k } else { logits.len() };
    let total: f64 = order[..rivals].iter().map(|&expert| logits[expert].exp()).sum();
    order[..spec.top_k].iter().map(|&expert| (expert, logits[expert].exp() / total)).collect()
}

pub(super) fn experts(harness: &mut Harness) -> Result<()> {
    for_each_spec(harness.specs.moes.clone(), |&spec| check_spec(harness, spec))
}

fn check_spec(harness: &mut Harness, spec: MoeSpec) -> Result<()> {
    let MoeSpec { hidden_size: hidden, num_experts: count, .. } = spec;
    let rank = harness.rank;
    let shard = rank.experts(count);
    let references: Vec<_> =
        (0..DISTINCT).map(|index| Reference::random(harness, &spec, index)).collect();
    // Multiples of a quarter, so that sums are exact and ties common. The offset would overflow a
    // softmax that did not subtract its maximum.
    let quarters = |seed, count| -> Vec<f64> {
        noise(seed, count, 6.0).into_iter().map(|value| value.round() / 4.0).collect()
    };
    let bias: Vec<f64> = quarters(9, count).into_iter().map(|value| value + 100.0).collect();
    let moe = load(harness, &spec, &references, &bias)?;

    for tokens in if harness.depth == Depth::Quick { &[3][..] } else { &[1, 40, 117] } {
        // The ranks are uneven, and the first of several is idle.
        let mut step = harness.step_of(&[(0, *tokens)]);
        let load =
            |index: usize| if index == rank.index { *tokens } else { (index * 29).min(*tokens) };
        step.group_tokens = (0..rank.count).map(load).collect();
        harness.set_step(&step)?;
        let bucket = tokens + PADDING;
        let buffer = harness.loader.f32_buffer(Rows::AllRanks, count)?;

        let mut inputs = Vec::new();
        let mut all_logits = Vec::new();
        let mut wanted = Vec::new();
        for row in 0..rank.count * bucket {
            let is_real = row % bucket < step.group_tokens[row / bucket];
            let input =
                if is_real { noise(row as u64, hidden, 1.0) } else { vec![f64::NAN; hidden] };
            let logits = quarters(row as u64, count);
            let biased: Vec<f64> =
                logits.iter().zip(&bias).map(|(logit, bias)| logit + bias).collect();
            let mut sum = vec![0.0; hidden];
            for (expert, weight) in choose(&spec, &biased)
                .into_iter()
                .filter(|(expert, _)| is_real && shard.contains(expert))
            {
                let result = references[(expert - shard.start) % DISTINCT]
                    .apply(spec.expert.activation, &input);
                sum.iter_mut()
                    .zip(spread_out(&result, hidden))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            all_logits.extend(logits.into_iter().map(|logit| logit as f32));
            // What pads a row would win, if it were read.
            all_logits.resize((row + 1) * buffer.width, 999.0);
            inputs.extend(input);
            wanted.extend(sum);
        }

        harness.kernels.stream.write(&all_logits, &buffer.memory)?;
        let input = harness.buffer(Rows::AllRanks, hidden, &inputs)?;
        let mut out = harness.buffer(Rows::AllRanks, hidden, &[])?;
        harness.kernels.route(&moe, &buffer)?;
        harness.kernels.experts(&moe, &input, &mut out)?;
        harness
            .expect(&out, &wanted, MOE_ERROR)
            .with_context(|| format!("with {:?} tokens", step.group_tokens))?;
    }
    Ok(())
}
