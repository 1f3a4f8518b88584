//! Bodies on their way through the stages, with no engine and no HTTP.

mod fuzz;
mod leniency;
mod openapi;
mod refusals;
mod support;
