//! Holds a reply to a shape, token by token, with llguidance.

mod lark;
mod schemas;
mod size;

use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Result, anyhow, ensure};
use inferrum_engine::{TokenId, mask_words};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

pub use self::lark::Shape;
use self::schemas::Schema;
use crate::Tokenizer;
use crate::request::RequestError;

/// llguidance recurses deeply, and a stack that overflows ends the process. This is well above
/// what a debug build needs at the limits in [`size`]; pages that are not reached cost nothing.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// The state of one choice of one request. After an error it is of no more use.
pub struct Grammar {
    matcher: Matcher,
    vocab_size: usize,
}

impl Clone for Grammar {
    /// A shallow copy would share a lock, and a budget of lexer states.
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), vocab_size: self.vocab_size }
    }
}

impl Grammar {
    /// The tokens that may come next, as [`inferrum_engine::RowProcessors::mask`] wants them. There is at
    /// least one, and stop tokens are among them only where the reply is complete.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let mask = self.matcher.compute_mask_or_eos().map_err(summary)?;
        Ok(mask.as_slice()[..mask_words(self.vocab_size)].to_vec())
    }

    pub fn accept(&mut self, token: TokenId) -> Result<()> {
        if self.matcher.is_stopped() && !self.matcher.is_error() {
            let is_stop = self.matcher.tok_env()?.tok_trie().eos_tokens().contains(&token);
            ensure!(is_stop, "the token {token} follows a complete reply");
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(summary)
    }
}

/// llguidance goes on to quote the grammar and the reply, which must not reach a log.
fn summary(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
}

/// Puts an error about a schema on one line, without advice on options that a client cannot set.
fn explain(error: anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    if text.contains("coerce_one_of") {
        return anyhow!("the alternatives of a oneOf may overlap; use anyOf");
    }
    if text.contains("NoExtensionBias") {
        return anyhow!("no value fits it");
    }
    match text.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(cause) => anyhow!("{} {cause}", summary(error)),
        None => summary(error),
    }
}

pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<TokenId>,
    /// It indexes the whole vocabulary, so it waits for the first request that needs it.
    factory: OnceLock<Result<ParserFactory>>,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>, mut stop_tokens: Vec<TokenId>) -> Self {
        stop_tokens.retain(|&token| (token as usize) < tokenizer.vocabulary.size());
        Self { tokenizer, stop_tokens, factory: OnceLock::new() }
    }

    /// None if any reply has this shape.
    pub fn compile(&self, shape: &Shape) -> Result<Option<Grammar>, RequestError> {
        let Some(param) = shape.cause() else { return Ok(None) };
        let refuse = |param: &str, error: &anyhow::Error| {
            RequestError::invalid(param, format_args!("cannot be enforced: {error}"))
        };
        let mut schemas = schemas::of(shape)?;
        let factory = self.factory.get_or_init(|| self.factory());
        let factory = factory.as_ref().map_err(|error| refuse(param, error))?;
        let start = |lark, schemas: &[Schema]| self.start(factory, lark, schemas);
        if let Ok(grammar) = start(shape.lark(&self.tokenizer), &schemas) {
            return Ok(Some(grammar));
        }
        // The error does not say which schema it is about.
        for schema in &mut schemas {
            match start(lark::only(schema), std::slice::from_ref(schema)) {
                Err(_) if schema.may_give_up() => schema.allow_any_object(),
                Err(error) => return Err(refuse(&schema.param, &error)),
                Ok(_) => {}
            }
        }
        start(shape.lark(&self.tokenizer), &schemas)
            .map(Some)
            .map_err(|error| refuse(param, &error))
    }

    /// The first mask is tried here, so that a schema which nothing fits is refused in time.
    fn start(&self, factory: &ParserFactory, lark: String, schemas: &[Schema]) -> Result<Grammar> {
        let mut grammars = vec![GrammarWithLexer::from_lark(lark)];
        grammars.extend(schemas.iter().map(Schema::grammar));
        let compile = || {
            let parser = factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
            let matcher = Matcher::new(Ok(parser.map_err(explain)?));
            let mut grammar = Grammar { matcher, vocab_size: self.tokenizer.vocabulary.size() };
            grammar.mask().map(|_| grammar).map_err(explain)
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler = builder.name("grammar".to_owned()).spawn_scoped(scope, compile)?;
            compiler.join().map_err(|_| anyhow!("the compiler of grammars panicked"))?
        })
    }

    fn factory(&self) -> Result<ParserFactory> {
        ensure!(!self.stop_tokens.is_empty(), "this model has no token that ends a reply");
        let vocabulary = &self.tokenizer.vocabulary;
        let word = |token| {
            let is_text = !vocabulary.is_special(token) && !self.stop_tokens.contains(&token);
            let marker: &[u8] = if is_text { &[] } else { &[TokTrie::SPECIAL_TOKEN_MARKER] };
            [marker, vocabulary.bytes(token)].concat()
        };
        let size = vocabulary.size() as TokenId;
        let words: Vec<_> = (0..size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, self.stop_tokens[0]), &words);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.stop_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens)?;
        // Its other limits, on the size of a grammar and the work of its lexer, stay as they are.
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Enough to choose among as many optional properties as a request may have.
        limits.max_items_in_row = 12_000;
        limits.step_max_items = 250_000;
        Ok(factory)
    }
}
