//! The stage that compiles a request's grammar, if it has one.

use std::sync::{Mutex, PoisonError};

use inferrum_engine::Mask;
use inferrum_text::{Grammar, GrammarCost, GrammarPlan, Part, RequestError};

use super::generate::ParamNames;
use crate::budget::{Account, Charge, Resource, Work};
use crate::error::ApiError;

pub struct PendingGrammar {
    pub(super) plan: GrammarPlan,
    pub(super) param_names: ParamNames,
}

/// A grammar at the start of a reply.
pub struct CompiledGrammar {
    pub grammar: Grammar,
    /// The tokens that a reply may start with.
    pub first_mask: Mask,
    pub schema_bytes: usize,
    _charge: Charge,
}

impl PendingGrammar {
    pub fn schema_bytes(&self) -> usize {
        self.plan.schema_bytes()
    }

    /// A grammar from the cache needs only its first mask, and does not wait for any compiler.
    pub fn work(&self) -> Work {
        match self.plan.cost() {
            GrammarCost::Cached => Work::Mask { schema_bytes: self.schema_bytes() },
            GrammarCost::Compile { max_steps } => Work::Compile { max_steps },
        }
    }

    /// Its memory is charged to `account` as it grows, and it stops soon after that has ended.
    pub fn compile(self, account: &Account) -> Result<CompiledGrammar, ApiError> {
        let schema_bytes = self.schema_bytes();
        let Self { plan, param_names } = self;
        let charge = Mutex::new(account.charge(Resource::GrammarBytes, 0)?);
        let may_hold = |bytes| {
            let mut charge = charge.lock().unwrap_or_else(PoisonError::into_inner);
            !account.has_ended() && charge.resize(bytes).is_ok()
        };
        let mut grammar = plan.compile(may_hold).map_err(|error| match account.eviction() {
            Some(cause) => cause.into(),
            None => param_names.refuse(error),
        })?;
        let first_mask = grammar.mask().map_err(|error| {
            let problem = format_args!("cannot be enforced: {error}");
            param_names.refuse(RequestError::invalid(Part::ResponseFormat, problem))
        })?;
        let mut charge = charge.into_inner().unwrap_or_else(PoisonError::into_inner);
        charge.resize(grammar.shared_bytes() + grammar.memory_bytes())?;
        Ok(CompiledGrammar {
            grammar,
            first_mask: first_mask.into(),
            schema_bytes,
            _charge: charge,
        })
    }
}
