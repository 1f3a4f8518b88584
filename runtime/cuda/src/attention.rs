//! Cuts a step's attention into work items for kernels/attention.cu, which explains the tiles.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use inferrum_engine::Span;

use crate::packet::NONE;
use crate::tuning::Tuning;

/// Longer than any sequence, and far from the numbers that are a step below zero.
pub(crate) const NO_WINDOW: usize = i32::MAX as usize;
/// Fewer tiles of keys are not worth a block of their own, and a merge.
const MIN_SPLIT_TILES: usize = 2;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WorkItem {
    first_query: u32,
    num_queries: u32,
    row_to_position: u32,
    block_table: u32,
    first_key: u32,
    end_key: u32,
    partial: u32,
    window: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Merge {
    first_query: u32,
    num_queries: u32,
    first_partial: u32,
    num_partials: u32,
}

impl WorkItem {
    fn key_tiles(&self, tile_keys: usize) -> usize {
        ((self.end_key - self.first_key) as usize).div_ceil(tile_keys)
    }
}

pub(crate) struct Planner {
    /// Query heads to a KV head.
    group: usize,
    /// How many items the GPU runs at once.
    wave: usize,
    tile_queries: usize,
    tile_keys: usize,
    pub items: Vec<WorkItem>,
    pub merges: Vec<Merge>,
}

impl Planner {
    pub fn new(group: usize, wave: usize, tuning: &Tuning) -> Self {
        let &Tuning { tile_queries, tile_keys, .. } = tuning;
        Self { group, wave, tile_queries, tile_keys, items: Vec::new(), merges: Vec::new() }
    }

    fn max_query_tiles(&self, tokens: usize, spans: usize) -> usize {
        tokens * self.group / self.tile_queries + spans
    }

    /// A part is at least a `wave`th of all the work, so splitting adds fewer items than that.
    pub fn max_items(&self, tokens: usize, spans: usize) -> usize {
        self.max_query_tiles(tokens, spans) + self.wave
    }

    pub fn max_merges(&self, tokens: usize, spans: usize) -> usize {
        self.max_query_tiles(tokens, spans).min(self.wave)
    }

    pub fn max_partials(&self) -> usize {
        2 * self.wave
    }

    pub fn plan(&mut self, spans: &[Span], window: usize) {
        self.items.clear();
        self.merges.clear();
        spans.iter().for_each(|span| self.add_query_tiles(span, window));
        self.split();
        // Blocks start in this order, so the short ones fill the gaps at the end.
        self.items.sort_unstable_by_key(|item| Reverse(item.key_tiles(self.tile_keys)));
    }

    /// The partial results that the plan leaves to be merged, for each KV head.
    pub fn num_partial_results(&self) -> usize {
        self.merges.iter().map(|merge| (merge.num_queries * merge.num_partials) as usize).sum()
    }

    fn add_query_tiles(&mut self, span: &Span, window: usize) {
        let end = span.rows.end * self.group;
        let row_to_position = (span.cached as u32).wrapping_sub(span.rows.start as u32);
        for first in (span.rows.start * self.group..end).step_by(self.tile_queries) {
            let count = self.tile_queries.min(end - first);
            let keys_of = |query: usize| span.cached + query / self.group - span.rows.start + 1;
            self.items.push(WorkItem {
                first_query: first as u32,
                num_queries: count as u32,
                row_to_position,
                block_table: span.table.start as u32,
                first_key: (keys_of(first).saturating_sub(window) / self.tile_keys * self.tile_keys)
                    as u32,
                end_key: keys_of(first + count - 1) as u32,
                partial: NONE,
                window: window as u32,
            });
        }
    }

    /// Splits each item that has more than its share of the work. A few are cut to fill one wave
    /// and no more; of many, only the outliers are.
    fn split(&mut self) {
        let whole = self.items.len();
        let shares = (self.wave + 1).saturating_sub(whole).clamp(self.wave.div_ceil(2), self.wave);
        let total: usize = self.items.iter().map(|item| item.key_tiles(self.tile_keys)).sum();
        let share = total.div_ceil(shares).max(MIN_SPLIT_TILES);
        let mut next_partial = 0;
        for index in 0..whole {
            let item = self.items[index];
            let tiles = item.key_tiles(self.tile_keys);
            let parts = tiles.div_ceil(share);
            if parts == 1 {
                continue;
            }
            let start =
                |part: usize| item.first_key + (tiles * part / parts * self.tile_keys) as u32;
            let mut pieces = (0..parts).map(|part| WorkItem {
                first_key: start(part),
                end_key: start(part + 1).min(item.end_key),
                partial: next_partial + part as u32,
                ..item
            });
            self.items[index] = pieces.next().unwrap_or(item);
            self.items.extend(pieces);
            self.merges.push(Merge {
                first_query: item.first_query,
                num_queries: item.num_queries,
                first_partial: next_partial,
                num_partials: parts as u32,
            });
            next_partial += parts as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn plan(group: usize, wave: usize, sequences: &[(usize, usize)]) -> (Planner, Vec<Span>) {
        let mut next_row = 0;
        let span = |&(cached, rows): &(usize, usize)| {
            next_row += rows;
            Span { rows: next_row - rows..next_row, cached, table: 0..0 }
        };
        let spans: Vec<_> = sequences.iter().map(span).collect();
        let mut planner = Planner::new(group, wave, &Tuning::default());
        planner.plan(&spans, NO_WINDOW);
        (planner, spans)
    }

    #[test]
    fn one_long_sequence_fills_a_wave_and_a_full_batch_is_left_whole() {
        assert_eq!(plan(4, 49, &[(100_000, 1)]).0.items.len(), 49);
        assert_eq!(plan(4, 49, &[(1000, 1); 256]).0.merges.len(), 0);
    }

    #[test]
    fn tiles_before_the_window_are_not_read() {
        let (mut planner, spans) = plan(4, 1, &[(1000, 1)]);
        planner.plan(&spans, 105);
        assert_eq!((planner.items[0].first_key, planner.items[0].end_key), (896, 1001));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_query_meets_each_of_its_keys_once_within_the_grid(
            group in prop::sample::select(vec![1, 3, 4, 7, 8, 71]),
            wave in 1..400_usize,
            sequences in prop::collection::vec(
                (prop_oneof![0..200_usize, 0..50_000_usize], prop_oneof![Just(1), 1..60_usize]), 1..12),
        ) {
            let (planner, spans) = plan(group, wave, &sequences);
            let tokens = spans.last().unwrap().rows.end;
            prop_assert!(planner.items.len() <= planner.max_items(tokens, spans.len()));
            prop_assert!(planner.merges.len() <= planner.max_merges(tokens, spans.len()));

            let mut items = planner.items.clone();
            items.sort_by_key(|item| item.first_key);
            let mut seen = vec![0; tokens * group];
            for item in items {
                let merge = planner.merges.iter().find(|merge| merge.first_query == item.first_query);
                match merge {
                    None => prop_assert_eq!(item.partial, NONE),
                    Some(merge) => {
                        prop_assert!(item.partial - merge.first_partial < merge.num_partials);
                        prop_assert!((item.partial as usize) < planner.max_partials());
                    }
                }
                for seen in &mut seen[item.first_query as usize..][..item.num_queries as usize] {
                    prop_assert_eq!(*seen, item.first_key);
                    *seen = item.end_key;
                }
            }
            for span in &spans {
                for (query, &seen) in seen.iter().enumerate().take(span.rows.end * group).skip(span.rows.start * group) {
                    let position = span.cached + query / group - span.rows.start;
                    prop_assert!((position + 1..=span.cached + span.rows.len()).contains(&(seen as usize)));
                }
            }
        }
    }
}
