//! What a choice is charged while it waits to start.

use crate::budget::{Account, Charge, OverBudget, Resource};

/// One choice's room in the queue, until it is dropped.
pub struct QueueSlot {
    _choice: Charge,
    _bytes: Charge,
}

impl QueueSlot {
    /// A slot for each choice, given the bytes that it will hold, or for none.
    pub fn reserve(account: &Account, choice_bytes: &[usize]) -> Result<Vec<Self>, OverBudget> {
        let mut choices = account.charge(Resource::QueuedChoices, choice_bytes.len())?;
        let mut bytes = account.charge(Resource::QueuedBytes, choice_bytes.iter().sum())?;
        let slot = |&amount| Self { _choice: choices.split(1), _bytes: bytes.split(amount) };
        Ok(choice_bytes.iter().map(slot).collect())
    }
}
