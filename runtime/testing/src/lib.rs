//! What the tests of several crates share: models, a stand-in hub, and a network that can fail.

mod hub;
mod json;
mod models;
mod process;
mod relay;

pub use hub::Hub;
pub use json::{edit_json, read_json, with};
pub use models::{
    FAMILIES, GRANITE, QUANTIZED, SHARDS, SMOLLM2, copy_of, copy_of_tiny_model, downloaded,
    files_in, model_cache, real_model, testdata, walk,
};
pub use process::{eventually, printed_folder, with_mounts};
pub use relay::{Relay, Traffic};
