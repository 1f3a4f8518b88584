//! The stage that compiles a request's grammar, if it has one.

use inferrum_engine::Mask;
use inferrum_text::{Grammar, GrammarPlan, Part, RequestError};

use super::generate::Params;
use crate::error::ApiError;

pub struct PendingGrammar {
    pub plan: GrammarPlan,
    pub(super) params: Params,
}

pub struct CompiledGrammar {
    pub grammar: Grammar,
    /// The tokens that a reply may start with.
    pub(super) first_mask: Mask,
}

impl PendingGrammar {
    /// A schema can take seconds.
    pub fn compile(self) -> Result<CompiledGrammar, ApiError> {
        let refuse = |error| self.params.refuse(error);
        let mut grammar = self.plan.compile().map_err(refuse)?;
        let first_mask = grammar.mask().map_err(|error| {
            let problem = format_args!("cannot be enforced: {error}");
            refuse(RequestError::invalid(Part::ResponseFormat, problem))
        })?;
        Ok(CompiledGrammar { grammar, first_mask: first_mask.into() })
    }
}
