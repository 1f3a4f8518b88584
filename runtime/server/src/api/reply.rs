//! Deltas in OpenAI's formats, whole or as chunks.

use std::borrow::Cow;
use std::sync::Arc;

use inferrum_text::Tokenizer;
use serde_json::{Value, json};

use super::logprobs::{CompletionLogprobs, Logprobs};
use super::request::Form;
use super::wire::{Choice, Content, Envelope};
use crate::deltas::Delta;
use crate::ending::FinishReason;
use crate::metrics::TokenCounts;
use crate::route::Route;

/// How much of one choice has been sent.
#[derive(Clone, Copy, Default)]
struct Sent {
    any: bool,
    /// The characters of its tokens.
    text_offset: usize,
    counts: TokenCounts,
}

/// What stays the same from chunk to chunk.
struct Frame {
    route: Route,
    id: String,
    created: i64,
    name: String,
    tokenizer: Arc<Tokenizer>,
    form: Form,
}

pub struct Reply {
    frame: Frame,
    sent: Vec<Sent>,
}

impl Reply {
    pub fn new(route: Route, id: &str, name: &str, tokenizer: &Arc<Tokenizer>, form: Form) -> Self {
        let (id, name, created) = (id.to_owned(), name.to_owned(), chrono::Utc::now().timestamp());
        let sent = vec![Sent::default(); form.num_choices];
        Self {
            frame: Frame { route, id, created, name, tokenizer: Arc::clone(tokenizer), form },
            sent,
        }
    }

    pub fn is_streamed(&self) -> bool {
        self.frame.form.stream
    }

    /// Whether the delta's chunk may be as long as a prompt.
    pub fn repeats_prompt(&self, delta: &Delta) -> bool {
        !self.sent[delta.choice].any && !self.frame.form.prompts.is_empty()
    }

    pub fn whole<'a>(&'a mut self, choices: &'a [Delta]) -> Envelope<'a> {
        let envelope = self.frame.envelope(choices, &mut self.sent);
        Envelope { usage: Some(usage(&self.sent, self.frame.form.n)), ..envelope }
    }

    pub fn chunk<'a>(&'a mut self, delta: &'a Delta) -> Envelope<'a> {
        let deltas = std::slice::from_ref(delta);
        if self.frame.form.continuous_usage {
            self.whole(deltas)
        } else {
            self.frame.envelope(deltas, &mut self.sent)
        }
    }

    /// Empty deltas that go before a chat's first, if it has several choices. OpenAI's Python client
    /// fails unless those first appear in order.
    pub fn openers(&self) -> Vec<Delta> {
        let is_due = self.frame.route == Route::Chat && self.sent.len() > 1 && !self.sent[0].any;
        if is_due { Delta::empty(self.sent.len()) } else { Vec::new() }
    }

    /// Follows the last delta, if it was asked for.
    pub fn usage_chunk(&mut self) -> Option<Envelope<'_>> {
        self.frame.form.include_usage.then(|| self.whole(&[]))
    }
}

impl Frame {
    fn envelope<'a>(&'a self, deltas: &'a [Delta], sent: &mut [Sent]) -> Envelope<'a> {
        let with_ids = self.route == Route::Chat && self.form.return_token_ids;
        let with_ids = with_ids && sent.iter().all(|choice| !choice.any);
        Envelope {
            id: &self.id,
            object: match self.route {
                Route::Completions => "text_completion",
                Route::Chat if self.form.stream => "chat.completion.chunk",
                Route::Chat => "chat.completion",
            },
            created: self.created,
            model: &self.name,
            choices: deltas
                .iter()
                .map(|delta| self.choice(delta, &mut sent[delta.choice]))
                .collect(),
            usage: None,
            prompt_token_ids: with_ids.then(|| &self.form.prompts[0].tokens[..]),
        }
    }

    fn choice<'a>(&'a self, delta: &'a Delta, sent: &mut Sent) -> Choice<'a> {
        let (form, vocabulary) = (&self.form, &self.tokenizer.vocabulary);
        let is_first = !std::mem::replace(&mut sent.any, true);
        sent.counts = delta.counts;
        let prompt = form.prompts.get(delta.choice / form.n);
        let prompt = prompt.filter(|_| is_first && self.route == Route::Completions);

        let (content, logprobs) = if self.route == Route::Chat {
            let logprobs = form.logprobs.then(|| Logprobs::chat(vocabulary, &delta.samples));
            (Content::chat(&delta.text, form.stream, is_first), logprobs)
        } else {
            let (mut text, mut logprobs) =
                (Cow::from(&delta.text.content), CompletionLogprobs::default());
            if let Some(prompt) = prompt.filter(|_| form.echo) {
                let echo =
                    prompt.text.clone().unwrap_or_else(|| self.tokenizer.decode(&prompt.tokens));
                logprobs.add_prompt(vocabulary, prompt.tokens[0], &delta.prompt_scores, &echo);
                sent.text_offset = echo.chars().count();
                text = (echo + &text).into();
            }
            let logprobs = form.logprobs.then(|| {
                logprobs.add_reply(vocabulary, &delta.samples, &mut sent.text_offset);
                Logprobs::Completion(logprobs)
            });
            (Content::Text(text), logprobs)
        };
        let token_ids = || delta.samples.iter().map(|sample| sample.token).collect();
        Choice {
            index: delta.choice,
            content,
            logprobs,
            finish_reason: delta.finish_reason.map(|reason| match reason {
                FinishReason::Stop => "stop",
                FinishReason::ToolCalls => "tool_calls",
                FinishReason::Length => "length",
            }),
            token_ids: form.return_token_ids.then(token_ids),
            prompt_token_ids: prompt
                .filter(|_| form.return_token_ids)
                .map(|prompt| &prompt.tokens[..]),
        }
    }
}

/// A prompt counts once, however many choices it has.
fn usage(choices: &[Sent], n: usize) -> Value {
    let firsts = choices.iter().step_by(n);
    let prompt: usize = firsts.clone().map(|choice| choice.counts.prompt).sum();
    let cached: usize = firsts.map(|choice| choice.counts.cached).sum();
    let generated: usize = choices.iter().map(|choice| choice.counts.generated).sum();
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}
