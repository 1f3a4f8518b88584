//! Prefill on another pod: a decode worker's client of the pool, and both ends of a transfer.

mod backoff;
mod client;
mod export;
mod identity;
mod import;
pub mod wire;

pub use self::client::PrefillClient;
pub use self::export::Exporter;
pub use self::identity::Identity;
pub use self::import::{Deadline, Import};
pub use self::wire::{CONTENT_TYPE, PrefillRequest, ROUTE, SERVICE_HEADER, WireError};
