//! The server behind the `inferrum` binary.
//!
//! The public modules are those that other crates of the workspace use. They are not a stable API.

mod api;
pub mod budget;
mod chat;
mod cli;
pub mod command;
mod deltas;
mod drain;
pub mod ending;
mod engine;
pub mod error;
mod fatal;
mod generation;
mod gpu_check;
pub mod http;
mod keys;
mod logging;
pub mod metrics;
mod model;
pub mod prefill;
pub mod protocols;
mod redaction;
pub mod request;
pub mod route;
mod serve;
mod threads;
mod token_counts;
mod transfer;

pub use self::model::TextProcessor;
