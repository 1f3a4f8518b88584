//! A condition before it has a type and a time.

use crate::reason::Reason;

/// Which of kstatus's three conditions is true. Exactly one is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Fails a `helm --wait` at once, so it is kept for what waiting will not mend.
    Stalled,
    Reconciling,
    Ready,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Truth {
    True,
    False,
    Unknown,
}

pub struct Finding<State> {
    pub state: State,
    pub reason: Reason,
    pub message: String,
}

pub fn finding<State>(state: State, reason: Reason, message: impl ToString) -> Finding<State> {
    Finding { state, reason, message: message.to_string() }
}
