//! What requests hold and cost.
//!
//! Each request has an [`Account`]. Memory and places in the queue are charged to it before they
//! are taken, and when a budget runs out its largest holder is evicted. Work that needs a core
//! takes turns on the [`Workers`].

mod account;
mod ledger;
mod resource;
mod workers;

pub use self::account::{Account, Budgets, Charge};
pub use self::resource::{OverBudget, Resource};
pub use self::workers::{Share, Work, Workers};

/// The largest body of one request.
pub const MAX_BODY_BYTES: usize = 16 << 20;
