//! The records of the last requests, for /perf_metrics, in TensorRT-LLM's shape.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use inferrum_engine::BLOCK_SIZE;
use schemars::JsonSchema;
use serde::Serialize;

use super::Stamp;
use super::record::Progress;
use crate::ending::Ending;

const KEPT_REQUESTS: usize = 1000;

#[derive(Clone, Serialize, JsonSchema)]
pub struct PerfRecord {
    request_id: String,
    outcome: &'static str,
    perf_metrics: PerfMetrics,
}

/// What a request never got to is `None`.
#[derive(Clone, Serialize, JsonSchema)]
struct PerfMetrics {
    first_iter: Option<u64>,
    last_iter: Option<u64>,
    timing_metrics: Timing,
    kv_cache_metrics: PromptBlocks,
}

/// In seconds since the server started.
#[derive(Clone, Serialize, JsonSchema)]
struct Timing {
    server_arrival_time: Option<f64>,
    arrival_time: Option<f64>,
    first_scheduled_time: Option<f64>,
    first_token_time: Option<f64>,
    server_first_token_time: Option<f64>,
    last_token_time: Option<f64>,
    #[serde(flatten)]
    transfer: Option<TransferTiming>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct TransferTiming {
    /// In bytes.
    kv_cache_size: usize,
    kv_cache_transfer_start: Option<f64>,
    kv_cache_transfer_end: Option<f64>,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
struct PromptBlocks {
    num_total_allocated_blocks: usize,
    /// Those for which no cached block had to go.
    num_new_allocated_blocks: usize,
    num_reused_blocks: usize,
    num_missed_blocks: usize,
}

impl PromptBlocks {
    fn of(choices: &[Progress]) -> Self {
        let mut blocks = Self::default();
        for choice in choices.iter().filter(|choice| choice.admitted.is_some()) {
            let reused = choice.counts.cached / BLOCK_SIZE;
            let missed = choice.counts.prompt.div_ceil(BLOCK_SIZE) - reused;
            blocks.num_total_allocated_blocks += missed;
            blocks.num_new_allocated_blocks += missed - choice.evicted_blocks;
            blocks.num_reused_blocks += reused;
            blocks.num_missed_blocks += missed;
        }
        blocks
    }
}

pub struct PerfRecords {
    started: Instant,
    kept: Mutex<VecDeque<PerfRecord>>,
}

impl PerfRecords {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), kept: Mutex::default() }
    }

    fn kept(&self) -> MutexGuard<'_, VecDeque<PerfRecord>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The record spans all the request's choices.
    pub(super) fn push(&self, id: &str, ending: Ending, arrived: Instant, choices: &[Progress]) {
        let seconds = |at: Option<Instant>| Some((at? - self.started).as_secs_f64());
        let first = |time: fn(&Progress) -> Option<Instant>| choices.iter().filter_map(time).min();
        let last_token = choices.iter().filter_map(|choice| Stamp::time(&choice.last_token)).max();
        let stamps =
            choices.iter().flat_map(|one| [&one.admitted, &one.first_token, &one.last_token]);
        let steps = stamps.flatten().filter_map(|stamp| stamp.step.get());
        let transfers = choices.iter().filter_map(|choice| choice.transfer);
        let transfer = transfers.clone().map(|one| one.end).max().map(|end| TransferTiming {
            kv_cache_size: transfers.clone().map(|one| one.bytes).sum(),
            kv_cache_transfer_start: seconds(transfers.map(|one| one.start).min()),
            kv_cache_transfer_end: seconds(Some(end)),
        });
        let perf_metrics = PerfMetrics {
            first_iter: steps.clone().min(),
            last_iter: steps.max(),
            timing_metrics: Timing {
                server_arrival_time: seconds(Some(arrived)),
                arrival_time: seconds(first(|choice| Some(choice.queued))),
                first_scheduled_time: seconds(first(|choice| Stamp::time(&choice.admitted))),
                first_token_time: seconds(first(|choice| Stamp::time(&choice.first_token))),
                server_first_token_time: seconds(first(|choice| choice.first_token_seen)),
                last_token_time: seconds(last_token),
                transfer,
            },
            kv_cache_metrics: PromptBlocks::of(choices),
        };
        let record =
            PerfRecord { request_id: id.to_owned(), outcome: ending.outcome(), perf_metrics };
        let mut kept = self.kept();
        if kept.len() == KEPT_REQUESTS {
            kept.pop_front();
        }
        kept.push_back(record);
    }

    /// In the order in which they ended.
    pub fn read(&self, drain: bool) -> VecDeque<PerfRecord> {
        if drain { std::mem::take(&mut self.kept()) } else { self.kept().clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_thousand_are_kept_until_they_are_drained() {
        let records = PerfRecords::new();
        (0..1200)
            .for_each(|id| records.push(&id.to_string(), Ending::Aborted, Instant::now(), &[]));
        for drain in [false, true] {
            let ids = records.read(drain).into_iter().map(|record| record.request_id);
            assert!(ids.eq((200..1200).map(|id| id.to_string())));
        }
        assert!(records.read(true).is_empty());
    }
}
