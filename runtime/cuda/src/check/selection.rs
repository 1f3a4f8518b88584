//! Which checks to run.

use anyhow::{Result, bail};

#[derive(Debug, Clone, Default)]
pub struct Selection {
    every_kernel: bool,
    kernels: Vec<String>,
    pub(super) models: bool,
    pub(super) start_up: bool,
    pub nccl: bool,
}

impl Selection {
    /// `kernels` are the names that may stand for one kernel's checks.
    pub(super) fn parse(list: &str, kernels: &[&str]) -> Result<Self> {
        let mut selection = Self::default();
        let list = match list {
            "none" => return Ok(selection),
            "all" => "kernels,models,start-up,nccl",
            _ => list,
        };
        for name in list.split(',') {
            match name {
                "kernels" => selection.every_kernel = true,
                "models" => selection.models = true,
                "start-up" => selection.start_up = true,
                "nccl" => selection.nccl = true,
                _ if kernels.contains(&name) => selection.kernels.push(name.to_owned()),
                _ => bail!(
                    "`{name}` is no check; expected all, none, or a list of kernels, models, \
                     start-up, nccl, {}",
                    kernels.join(", ")
                ),
            }
        }
        Ok(selection)
    }

    pub(super) fn has_kernel(&self, name: &str) -> bool {
        self.every_kernel || self.kernels.iter().any(|kernel| kernel == name)
    }
}
