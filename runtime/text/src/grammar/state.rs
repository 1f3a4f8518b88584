//! Where one reply stands in its grammar.

use std::sync::Arc;

use anyhow::{Result, ensure};
use inferrum_engine::{TokenId, mask_words};
use llguidance::TokenParser;
use llguidance::toktrie::SimpleVob;

use super::compile::{Compiled, guarded};
use super::duplicates::Duplicates;
use crate::Tokenizer;
use crate::reply::{ReplyDelta, ReplyParser};

/// About what the Earley parser keeps for each of its items, and for each byte of the reply.
const BYTES_PER_ITEM: usize = 16;
const BYTES_PER_REPLY_BYTE: usize = 64;

/// The state of one choice of one request. After an error it is of no more use.
pub struct Grammar {
    compiled: Arc<Compiled>,
    tokenizer: Arc<Tokenizer>,
    parser: TokenParser,
    /// It tells where in the reply a JSON value begins.
    reply_parser: ReplyParser,
    /// For the JSON value that was begun last.
    duplicates: Option<Duplicates>,
    /// What the parser has come to hold by reading the reply.
    reply_bytes: usize,
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self {
            compiled: Arc::clone(&self.compiled),
            tokenizer: Arc::clone(&self.tokenizer),
            // A shallow copy would share a lock, and a budget of lexer states.
            parser: self.parser.deep_clone(),
            reply_parser: self.reply_parser.clone(),
            duplicates: self.duplicates.clone(),
            reply_bytes: self.reply_bytes,
        }
    }
}

impl Grammar {
    pub(super) fn new(
        compiled: Arc<Compiled>,
        tokenizer: Arc<Tokenizer>,
        reply_parser: ReplyParser,
    ) -> Self {
        let parser = compiled.parser.deep_clone();
        Self { compiled, tokenizer, parser, reply_parser, duplicates: None, reply_bytes: 0 }
    }

    /// About the memory that this state holds, and that a clone of it would. It grows with the reply.
    pub fn memory_bytes(&self) -> usize {
        self.parser.parser.lexer_stats().num_bytes + self.reply_bytes
    }

    /// About the memory that all clones share, besides what each holds.
    pub fn shared_bytes(&self) -> usize {
        self.compiled.shared_bytes + self.compiled.parser.parser.lexer_stats().num_bytes
    }

    /// The tokens that may come next, as [`inferrum_engine::RowProcessors::mask`] wants them. There
    /// is at least one, and stop tokens are among them only where the reply is complete.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let mut mask = match self.parser.stopped() {
            true => self.complete()?,
            false => guarded(|| self.parser.compute_mask())?,
        };
        self.remove_duplicates(&mut mask)?;
        Ok(mask.as_slice()[..mask_words(self.tokenizer.vocabulary.size())].to_vec())
    }

    pub fn accept(&mut self, token: TokenId) -> Result<()> {
        if self.parser.stopped() {
            ensure!(
                self.complete()?.is_allowed(token),
                "the token {token} follows a complete reply"
            );
            return Ok(());
        }
        let items_before = self.parser.parser_stats().all_items;
        guarded(|| {
            self.parser.consume_token(token)?;
            self.parser.check_stop()
        })?;
        self.reply_bytes += (self.parser.parser_stats().all_items - items_before) * BYTES_PER_ITEM
            + self.tokenizer.vocabulary.bytes(token).len() * BYTES_PER_REPLY_BYTE;
        let delta = self.reply_parser.push(token, None);
        self.follow_json(token, &delta)
    }

    /// The mask of a parser that has stopped, which allows only the stop tokens.
    fn complete(&self) -> Result<SimpleVob> {
        ensure!(self.parser.stop_reason().is_ok(), "the grammar has already failed");
        Ok(self.parser.token_env.tok_trie().eos_token_set())
    }

    fn remove_duplicates(&self, mask: &mut SimpleVob) -> Result<()> {
        let duplicates = self.duplicates.as_ref().filter(|it| it.is_at_risk());
        let Some((duplicates, roots)) = duplicates.zip(self.compiled.duplicates.as_ref()) else {
            return Ok(());
        };
        for token in mask.to_list() {
            if duplicates.would_repeat(self.tokenizer.vocabulary.bytes(token), &roots.nodes) {
                mask.disallow_token(token);
            }
        }
        ensure!(!mask.is_zero(), "the reply can only go on by repeating a key or an item");
        Ok(())
    }

    /// The reply parser may hold text back, so it is asked only for the start of each JSON value.
    fn follow_json(&mut self, token: TokenId, delta: &ReplyDelta) -> Result<()> {
        let Some(roots) = &self.compiled.duplicates else { return Ok(()) };
        let call = delta.calls.last().and_then(|call| Some((call.start.as_ref()?, call)));
        let start = match call {
            Some((start, call)) => roots.arguments.get(&start.name).zip(Some(&call.arguments)),
            None if self.duplicates.is_some() || delta.content.is_empty() => None,
            None => roots.answer.as_ref().zip(Some(&delta.content)),
        };
        let read = match (start, &mut self.duplicates) {
            (Some((&root, text)), duplicates) => {
                duplicates.insert(Duplicates::new(root)).read(text.as_bytes(), &roots.nodes)
            }
            (None, Some(duplicates)) if duplicates.is_open() => {
                duplicates.read(self.tokenizer.vocabulary.bytes(token), &roots.nodes)
            }
            (None, _) => Ok(()),
        };
        ensure!(read.is_ok(), "the reply repeats a key or an item");
        Ok(())
    }
}
