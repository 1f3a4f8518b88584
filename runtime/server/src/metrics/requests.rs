//! The series that requests' records update.

use std::time::Instant;

use anyhow::Result;
use prometheus::{Histogram, IntCounter, IntCounterVec};

use super::Stamp;
use super::catalogue::{Catalogue, only};
use super::record::Progress;
use crate::ending::{Ending, Outcome};
use crate::route::Route;
use crate::transfer::Transfer;

pub struct RequestMetrics {
    pub tokenizations: IntCounter,
    requests: IntCounterVec,
    responses: IntCounterVec,
    finished: IntCounterVec,
    remote_prefills: IntCounterVec,
    transfers: IntCounterVec,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
    time_per_output_token: Histogram,
    e2e_latency: Histogram,
    queue_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    inference_time: Histogram,
    prompt_length: Histogram,
    generated_length: Histogram,
    longest_choice: Histogram,
}

impl RequestMetrics {
    pub(super) fn new(list: &mut Catalogue) -> Result<Self> {
        Ok(Self {
            tokenizations: only(list.counters("inferrum_prompt_tokenizations_total"))?,
            requests: list.counters("inferrum_requests_total")?,
            responses: list.counters("inferrum_responses_total")?,
            finished: list.counters("vllm:request_success_total")?,
            remote_prefills: list.counters("inferrum_remote_prefills_total")?,
            transfers: list.counters("nv_trt_llm_disaggregated_serving_metrics")?,
            prompt_tokens: only(list.counters("vllm:prompt_tokens_total"))?,
            generation_tokens: only(list.counters("vllm:generation_tokens_total"))?,
            time_to_first_token: list.histogram("vllm:time_to_first_token_seconds")?,
            inter_token_latency: list.histogram("vllm:inter_token_latency_seconds")?,
            time_per_output_token: list.histogram("vllm:request_time_per_output_token_seconds")?,
            e2e_latency: list.histogram("vllm:e2e_request_latency_seconds")?,
            queue_time: list.histogram("vllm:request_queue_time_seconds")?,
            prefill_time: list.histogram("vllm:request_prefill_time_seconds")?,
            decode_time: list.histogram("vllm:request_decode_time_seconds")?,
            inference_time: list.histogram("vllm:request_inference_time_seconds")?,
            prompt_length: list.histogram("vllm:request_prompt_tokens")?,
            generated_length: list.histogram("vllm:request_generation_tokens")?,
            longest_choice: list.histogram("vllm:request_max_num_generation_tokens")?,
        })
    }

    pub(super) fn count_prompt(&self, tokens: usize, arrived: Instant, computed: Instant) {
        self.prompt_tokens.inc_by(tokens as u64);
        observe(&self.time_to_first_token, Some(arrived), Some(computed));
    }

    pub(super) fn count_remote_prefill(&self, transfer: Option<Transfer>) {
        let outcome = if transfer.is_some() { "success" } else { "fallback" };
        self.remote_prefills.with_label_values(&[outcome]).inc();
        if let Some(Transfer { start, end, .. }) = transfer {
            let milliseconds = ((end - start).as_secs_f64() * 1e3).round() as u64;
            self.transfers.with_label_values(&["kv_cache_transfer_ms"]).inc_by(milliseconds);
            self.transfers.with_label_values(&["request_count"]).inc();
        }
    }

    pub(super) fn count_token(&self, previous: Option<Instant>, at: Instant) {
        self.generation_tokens.inc();
        observe(&self.inter_token_latency, previous, Some(at));
    }

    pub(super) fn count_choice(&self, arrived: Instant, choice: &Progress) {
        if let Ending::Finished(_) = choice.ending {
            self.observe_finished(arrived, choice);
        }
        if let Some(reason) = choice.ending.finished_reason() {
            self.finished.with_label_values(&[reason]).inc();
        }
    }

    pub(super) fn count_request(&self, route: Route, outcome: &Outcome, choices: &[Progress]) {
        let Outcome { ending, status, .. } = *outcome;
        let longest = choices.iter().map(|choice| choice.counts.generated).max();
        if let (Ending::Finished(_), Some(longest)) = (ending, longest) {
            self.longest_choice.observe(longest as f64);
        }
        self.requests.with_label_values(&[route.label(), ending.outcome()]).inc();
        self.responses.with_label_values(&[route.label(), &status.to_string()]).inc();
    }

    fn observe_finished(&self, arrived: Instant, choice: &Progress) {
        let [admitted, first_token, last_token] =
            [&choice.admitted, &choice.first_token, &choice.last_token].map(Stamp::time);
        observe(&self.e2e_latency, Some(arrived), last_token);
        observe(&self.queue_time, Some(choice.queued), admitted);
        observe(&self.prefill_time, admitted, first_token);
        observe(&self.decode_time, first_token, last_token);
        observe(&self.inference_time, admitted, last_token);
        let generated = choice.counts.generated;
        if let (Some(decoding), 2..) = (seconds(first_token, last_token), generated) {
            self.time_per_output_token.observe(decoding / (generated - 1) as f64);
        }
        self.prompt_length.observe(choice.counts.prompt as f64);
        self.generated_length.observe(generated as f64);
    }
}

fn seconds(from: Option<Instant>, to: Option<Instant>) -> Option<f64> {
    Some(to?.duration_since(from?).as_secs_f64())
}

fn observe(histogram: &Histogram, from: Option<Instant>, to: Option<Instant>) {
    if let Some(seconds) = seconds(from, to) {
        histogram.observe(seconds);
    }
}
