//! Which layers have a sliding window.

use anyhow::{Result, bail, ensure};

use crate::fields::Fields;

/// Each layer's window. `layer_types` says which layers have one; in a config without that list,
/// `is_sliding` does, by the layer's index.
pub(crate) fn windows(
    config: Fields,
    num_layers: usize,
    window: Option<usize>,
    is_sliding: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..num_layers).map(|index| window.filter(|_| is_sliding(index))).collect());
    };
    let listed = types.len();
    ensure!(listed == num_layers, "layer_types has {listed} entries for {num_layers} layers");
    let window_of = |kind: String| match (kind.as_str(), window) {
        ("full_attention", _) => Ok(None),
        ("sliding_attention", Some(_)) => Ok(window),
        ("sliding_attention", None) => bail!("layer_types has {kind}, but no sliding_window"),
        _ => bail!("the layer type {kind} is not supported"),
    };
    types.into_iter().map(window_of).collect()
}
