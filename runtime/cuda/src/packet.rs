//! A step as the kernels read it, and their results as the host does.
//!
//! ```text
//! | work items, merges | the same within the window | group | token rows | logit rows | lists |
//! ```
//!
//! The lists are block tables, masks and adjustments. They are ragged, and only what a step uses of
//! them is uploaded. The other parts are padded to lengths that depend only on the model and the
//! bucket. The structs mirror those in kernels/.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable, cast_slice_mut};
use inferrum_engine::{
    BLOCK_SIZE, Input, Logprobs, MAX_STEP_ADJUSTMENTS, MAX_TOP_LOGPROBS, Sample, Step, mask_words,
};

use inferrum_model::{Config, Rank};

use crate::attention::{Merge, NO_WINDOW, Planner, WorkItem};
use crate::experts::{Group, Share};
use crate::tuning::Tuning;

pub(crate) const NONE: u32 = u32::MAX;
const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TokenRow {
    token: u32,
    sample_slot: u32,
    position: u32,
    kv_slot: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LogitRow {
    row: u32,
    slot: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    draw: f32,
    top_logprobs: u32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    follows_last_sample: u32,
    adjustments: u32,
    num_adjustments: u32,
    mask: u32,
    is_edited: u32,
    target: u32,
    /// The kernels align it to 16 bytes.
    padding: [u32; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Adjustment {
    token: u32,
    bias: f32,
    in_prompt: u32,
    times_generated: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sampled {
    token: u32,
    logprob: f32,
    /// NONE if no logprobs were asked for.
    num_top: u32,
    top_tokens: [u32; MAX_TOP_LOGPROBS as usize],
    top_logprobs: [f32; MAX_TOP_LOGPROBS as usize],
}

impl Sampled {
    pub fn decode(&self) -> Option<Sample> {
        let logprobs = (self.num_top != NONE).then(|| {
            let top = self.top_tokens.into_iter().zip(self.top_logprobs);
            Logprobs { chosen: self.logprob, top: top.take(self.num_top as usize).collect() }
        });
        (self.token != NONE).then_some(Sample { token: self.token, logprobs })
    }
}

/// The largest step.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Capacity {
    pub tokens: usize,
    pub sequences: usize,
    /// Of one sequence, in tokens.
    pub length: usize,
    /// That share the experts.
    pub ranks: usize,
}

impl Capacity {
    /// The most spans, and so the most logit rows, in a step of that many tokens.
    pub fn spans_in(&self, tokens: usize) -> usize {
        self.sequences.min(tokens)
    }
}

/// Where a packet has a part, in bytes, and how many entries.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Part {
    pub offset: usize,
    pub count: usize,
}

/// Of attention.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Work {
    pub items: Part,
    pub merges: Part,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    /// Empty for a dense model.
    pub group: Part,
    pub tokens: Part,
    pub logit_rows: Part,
    pub full: Work,
    /// Empty for a model without a window.
    pub windowed: Work,
    pub lists: usize,
}

pub(crate) struct Encoder {
    capacity: Capacity,
    vocab_size: usize,
    window: Option<usize>,
    share: Option<Share>,
    planner: Planner,
}

impl Encoder {
    /// `wave` is how many attention work items the GPU runs at once.
    pub fn new(
        config: &Config,
        rank: Rank,
        capacity: Capacity,
        wave: usize,
        tuning: Tuning,
    ) -> Self {
        Self {
            capacity,
            vocab_size: config.vocab_size,
            window: config.window(),
            share: config.mixture.map(|mixture| Share { mixture, rank, tuning }),
            planner: Planner::new(config.num_heads / config.num_kv_heads, wave, &tuning),
        }
    }

    pub fn max_partials(&self) -> usize {
        self.planner.max_partials()
    }

    /// The partial results of attention in a layer with that window, for each KV head.
    pub fn num_partial_results(&mut self, step: &Step, window: Option<usize>) -> usize {
        self.planner.plan(&step.spans, window.unwrap_or(NO_WINDOW));
        self.planner.num_partial_results()
    }

    pub fn layout(&self, bucket: usize) -> Layout {
        let spans = self.capacity.spans_in(bucket);
        let mut end = 0;
        let mut part = |count: usize, size: usize| {
            let offset = end;
            end += count * size;
            Part { offset, count }
        };
        let mut work = |copies: usize| Work {
            items: part(copies * self.planner.max_items(bucket, spans), size_of::<WorkItem>()),
            merges: part(copies * self.planner.max_merges(bucket, spans), size_of::<Merge>()),
        };
        Layout {
            full: work(1),
            windowed: work(self.window.iter().len()),
            group: part(self.share.iter().len(), size_of::<Group>()),
            tokens: part(bucket, size_of::<TokenRow>()),
            logit_rows: part(spans, size_of::<LogitRow>()),
            lists: end,
        }
    }

    /// The size of the largest packet.
    pub fn max_bytes(&self) -> usize {
        let Capacity { tokens, length, .. } = self.capacity;
        let of_span = length.div_ceil(BLOCK_SIZE) + mask_words(self.vocab_size);
        let lists = self.capacity.spans_in(tokens) * of_span * WORD;
        self.layout(tokens).lists + lists + MAX_STEP_ADJUSTMENTS * size_of::<Adjustment>()
    }

    /// Writes the step, padded to the layout, and returns its size. Kernels check no index, so
    /// whatever would take one out of its buffers or past `num_blocks` is refused here.
    pub fn encode(
        &mut self,
        step: &Step,
        layout: &Layout,
        num_blocks: usize,
        packet: &mut [u8],
    ) -> Result<usize> {
        self.validate(step, layout, num_blocks)?;
        let masks = step.block_tables.len();
        let adjustments = masks + step.masks.len();
        let end =
            layout.lists + adjustments * WORD + step.adjustments.len() * size_of::<Adjustment>();
        ensure!(end <= packet.len(), "a step's lists do not fit its packet");

        let rows = step.inputs.iter().zip(&step.positions).zip(&step.kv_slots);
        let rows = rows.map(|((&input, &position), &kv_slot)| match input {
            Input::Token(token) => TokenRow { token, sample_slot: NONE, position, kv_slot },
            Input::LastSample(slot) => TokenRow { token: 0, sample_slot: slot, position, kv_slot },
        });
        let padding = TokenRow { token: 0, sample_slot: NONE, position: 0, kv_slot: NONE };
        write(packet, layout.tokens, rows, padding);

        let rows = step.logit_rows.iter().map(|row| self.logit_row(step, row, masks, adjustments));
        write(packet, layout.logit_rows, rows, LogitRow { slot: NONE, ..LogitRow::zeroed() });

        for (work, window) in [(layout.full, Some(NO_WINDOW)), (layout.windowed, self.window)] {
            let Some(window) = window else { continue };
            self.planner.plan(&step.spans, window);
            write(packet, work.items, self.planner.items.iter().copied(), WorkItem::zeroed());
            write(packet, work.merges, self.planner.merges.iter().copied(), Merge::zeroed());
        }

        let alone = [step.num_tokens()];
        let tokens = if step.group_tokens.is_empty() { &alone[..] } else { &step.group_tokens };
        let group = self.share.map(|share| share.group(layout.tokens.count, tokens));
        write(packet, layout.group, group.into_iter(), Group::zeroed());

        let lists: &mut [u32] = cast_slice_mut(&mut packet[layout.lists..end]);
        lists[..masks].copy_from_slice(&step.block_tables);
        lists[masks..adjustments].copy_from_slice(&step.masks);
        for (to, from) in
            cast_slice_mut(&mut lists[adjustments..]).iter_mut().zip(&step.adjustments)
        {
            let &inferrum_engine::Adjustment { token, bias, in_prompt, times_generated } = from;
            *to = Adjustment { token, bias, in_prompt: in_prompt.into(), times_generated };
        }
        Ok(end)
    }

    /// `masks` and `adjustments` are where those lists start.
    fn logit_row(
        &self,
        step: &Step,
        row: &inferrum_engine::LogitRow,
        masks: usize,
        adjustments: usize,
    ) -> LogitRow {
        let (sampling, edits) = (row.sampling, row.edits.clone().unwrap_or_default());
        let most_logprobs = self.vocab_size.min(MAX_TOP_LOGPROBS.into()) as u32;
        LogitRow {
            row: row.row as u32,
            slot: row.slot,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            draw: sampling.draw(step.positions[row.row]),
            top_logprobs: sampling.logprobs.map_or(NONE, |count| most_logprobs.min(count.into())),
            repetition_penalty: edits.penalties.repetition,
            presence_penalty: edits.penalties.presence,
            frequency_penalty: edits.penalties.frequency,
            follows_last_sample: matches!(step.inputs[row.row], Input::LastSample(_)).into(),
            adjustments: (adjustments + edits.adjustments.start * size_of::<Adjustment>() / WORD)
                as u32,
            num_adjustments: edits.adjustments.len() as u32,
            mask: edits.mask.map_or(NONE, |start| (masks + start) as u32),
            is_edited: row.edits.is_some().into(),
            target: row.target.unwrap_or(NONE),
            padding: [0; 3],
        }
    }

    fn validate(&self, step: &Step, layout: &Layout, num_blocks: usize) -> Result<()> {
        let is_token = |token: u32| (token as usize) < self.vocab_size;
        let is_slot = |slot: u32| (slot as usize) < self.capacity.sequences;
        ensure!(
            step.busiest() <= layout.tokens.count
                && step.spans.len().max(step.logit_rows.len()) <= layout.logit_rows.count,
            "a step is larger than its bucket"
        );
        if let Some(Share { rank, .. }) = self.share.filter(|share| share.rank.count > 1) {
            ensure!(
                step.group_tokens.len() == rank.count
                    && step.group_tokens[rank.index] == step.num_tokens(),
                "a step does not list the tokens of its group"
            );
        }
        let is_input = |input: &Input| match *input {
            Input::Token(token) => is_token(token),
            Input::LastSample(slot) => is_slot(slot),
        };
        ensure!(
            step.inputs.iter().all(is_input)
                && step
                    .logit_rows
                    .iter()
                    .all(|row| is_slot(row.slot) && row.target.is_none_or(is_token))
                && step.adjustments.iter().all(|adjustment| is_token(adjustment.token)),
            "a step names a token or a slot that does not exist"
        );
        // The rows' KV slots are in these blocks.
        let highest = step.block_tables.iter().copied().max();
        ensure!(
            highest.is_none_or(|block| (block as usize) < num_blocks),
            "a step names a block that does not exist"
        );
        for edits in step.logit_rows.iter().filter_map(|row| row.edits.as_ref()) {
            let mask_end = edits.mask.map_or(0, |start| start + mask_words(self.vocab_size));
            ensure!(
                mask_end <= step.masks.len() && edits.adjustments.end <= step.adjustments.len(),
                "a step lacks the mask or the adjustments of a row"
            );
        }
        Ok(())
    }
}

fn write<T: Pod>(
    packet: &mut [u8],
    part: Part,
    mut entries: impl ExactSizeIterator<Item = T>,
    padding: T,
) {
    assert!(entries.len() <= part.count, "{} entries overrun {part:?}", entries.len());
    let bytes = &mut packet[part.offset..][..part.count * size_of::<T>()];
    cast_slice_mut(bytes).fill_with(|| entries.next().unwrap_or(padding));
}

#[cfg(test)]
mod tests {
    use inferrum_engine::{Edits, Sampling};

    use super::*;

    #[test]
    fn what_would_take_a_kernel_out_of_bounds_is_refused() {
        let encode = |input, block, slot, mask| {
            let capacity = Capacity { tokens: 4, sequences: 2, length: 16, ranks: 1 };
            let config = Config { vocab_size: 40, ..crate::benchmark::llama_3_1_8b().unwrap() };
            let mut encoder = Encoder::new(&config, Rank::ALONE, capacity, 1, Tuning::default());
            let mut step = Step { masks: vec![0; 2], ..Step::default() };
            step.push_span([input], 0, &[block]);
            let edits = Edits { mask: Some(mask), ..Edits::default() };
            step.sample_last_row(slot, Sampling::GREEDY, Some(edits));
            let mut packet = vec![0_u32; encoder.max_bytes() / WORD];
            encoder.encode(&step, &encoder.layout(4), 3, cast_slice_mut(&mut packet)).is_ok()
        };
        assert!(encode(Input::Token(39), 2, 1, 0) && encode(Input::LastSample(1), 2, 1, 0));
        assert!(!encode(Input::Token(40), 2, 1, 0) && !encode(Input::LastSample(2), 2, 1, 0));
        assert!(!encode(Input::Token(0), 3, 1, 0) && !encode(Input::Token(0), 2, 2, 0));
        assert!(!encode(Input::Token(0), 2, 1, 1));
    }
}
