//! Where one choice stands in its request's grammar.

use std::sync::Arc;

use inferrum_engine::{Mask, TokenId};
use inferrum_text::Grammar;

use crate::budget::{Account, Charge, OverBudget, Resource, Share, Work};
use crate::deltas::Failure;
use crate::request::CompiledGrammar;

pub struct GrammarState {
    start: Arc<CompiledGrammar>,
    /// It is made for the first token, so that a choice in the queue costs no copy.
    own: Option<OwnCopy>,
    account: Account,
    share: Share,
}

struct OwnCopy {
    grammar: Box<Grammar>,
    charge: Charge,
}

impl GrammarState {
    pub fn new(start: Arc<CompiledGrammar>, account: &Account, share: &Share) -> Self {
        Self { start, own: None, account: account.clone(), share: share.clone() }
    }

    /// Returns the tokens that may follow this one.
    pub async fn advance(&mut self, token: TokenId) -> Result<Mask, Failure> {
        self.accept(token, |grammar| Ok(grammar.mask()?.into())).await
    }

    /// For the token that stops a reply. It fails if the reply does not fit.
    pub async fn finish(&mut self, token: TokenId) -> Result<(), Failure> {
        self.accept(token, |_| Ok(())).await
    }

    /// It runs on a worker. A mask can take milliseconds, in which the calling thread has other
    /// choices' tokens to pass on.
    async fn accept<T: Send + 'static>(
        &mut self,
        token: TokenId,
        then: fn(&mut Grammar) -> anyhow::Result<T>,
    ) -> Result<T, Failure> {
        let own = self.own.take();
        let start = Arc::clone(&self.start);
        let account = self.account.clone();
        let job = move || {
            let mut own = own.map_or_else(|| OwnCopy::of(&start.grammar, &account), Ok)?;
            own.grammar.accept(token).map_err(Failure::Grammar)?;
            let output = then(&mut own.grammar).map_err(Failure::Grammar)?;
            own.charge.resize(own.grammar.memory_bytes())?;
            Ok::<_, Failure>((output, own))
        };
        let work = Work::Mask { schema_bytes: self.start.schema_bytes };
        let (output, own) = self.share.run(work, job).await.map_err(Failure::Grammar)??;
        self.own = Some(own);
        Ok(output)
    }
}

impl OwnCopy {
    fn of(start: &Grammar, account: &Account) -> Result<Self, OverBudget> {
        let charge = account.charge(Resource::GrammarBytes, start.memory_bytes())?;
        Ok(Self { grammar: Box::new(start.clone()), charge })
    }
}
