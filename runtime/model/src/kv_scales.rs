//! The scales that a checkpoint brings for an FP8 cache.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use crate::plan::{KvScales, ModelPlan};
use crate::weights::{Checkpoint, KEY_SCALES, LAYERS, VALUE_SCALES};

/// Gives each layer its scales, and adds their names to `used`. A layer without any keeps 1.
pub(crate) fn read(
    plan: &mut ModelPlan,
    checkpoint: &Checkpoint,
    used: &mut HashSet<String>,
) -> Result<()> {
    let before = used.len();
    for (index, layer) in plan.layers.iter_mut().enumerate() {
        let mut scale = |names: [&str; 4]| {
            let mut names =
                names.into_iter().map(|name| format!("{LAYERS}.{index}.self_attn.{name}"));
            let Some(array) = names.find_map(|name| checkpoint.optional_array(&name)) else {
                return Ok(1.0);
            };
            // Of one for each head, the largest saturates none.
            let scale = array.read_f32(0, array.len())?.into_iter().fold(f32::NAN, f32::max);
            ensure!(
                scale.is_normal() && scale > 0.0,
                "the tensor {} is {scale}, which is no scale",
                array.name
            );
            used.insert(array.name);
            Ok(scale)
        };
        layer.attention.kv_scales =
            KvScales { key: scale(KEY_SCALES)?, value: scale(VALUE_SCALES)? };
    }
    let (found, wanted) = (used.len() - before, 2 * plan.layers.len());
    if found < wanted {
        plan.notes.push(format!(
            "the checkpoint has {found} of the {wanted} scales for an FP8 cache; without one, keys or \
             values saturate at 448"
        ));
    }
    Ok(())
}
