//! From a model's specs to machine code, by NVRTC or from the cache. None of it uses the GPU.

use std::path::Path;

use anyhow::{Context, Result};
use inferrum_model::ModelPlan;

use crate::driver::GpuInfo;
use crate::driver::nvrtc::{self, Compiled};
use crate::modules::{self, ModuleSource};
use crate::program_cache;
use crate::sources::Variant;
use crate::specs::Specs;
use crate::tuning::Tuning;

const ARCHITECTURE_OPTION: &str = "--gpu-architecture=";

/// One of a model's modules, for tools that look at the machine code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelModule(ModuleSource);

impl KernelModule {
    /// Each one that the model needs.
    pub fn all_of(plan: &ModelPlan) -> Result<Vec<Self>> {
        Ok(modules::all(&Specs::of(plan)?, &Tuning::default()).into_iter().map(Self).collect())
    }

    /// The name of its file in kernels/.
    pub fn file(&self) -> &'static str {
        self.0.file
    }

    /// Whether it is compiled with a macro, given as `NAME=value`.
    pub fn defines(&self, definition: &str) -> bool {
        self.0.macros.contains(&format!("-D{definition}"))
    }

    /// For a GPU such as `sm_90`. The log has each kernel's registers and spills.
    pub fn compile(&self, architecture: i32) -> Result<Compiled> {
        compile(&self.0, architecture, &Variant::default())
    }
}

/// The machine code of all of a model's modules. Each cubin is known to be whole.
pub(crate) struct Cubins {
    pub specs: Specs,
    pub tuning: Tuning,
    modules: Vec<(ModuleSource, Vec<u8>)>,
}

impl Cubins {
    pub fn build(gpu: &GpuInfo, specs: Specs, variant: &Variant) -> Result<Self> {
        Self::from_each(specs, variant.tuning, |module| cubin(module, gpu, variant))
    }

    /// The binary's own kernels, from the `cache` folder where it has them. No variant goes there.
    pub fn obtain(gpu: &GpuInfo, specs: Specs, cache: Option<&Path>) -> Result<Self> {
        let own = Variant::default();
        let Some(folder) = cache else { return Self::build(gpu, specs, &own) };
        Self::from_each(specs, own.tuning, |module| {
            let options = options(module, gpu.architecture(), &own);
            let inputs = (&gpu.name, gpu.nvrtc.version, module.file, options, own.sources());
            program_cache::get_or_build(folder, &format!("{inputs:?}"), || cubin(module, gpu, &own))
        })
    }

    fn from_each(
        specs: Specs,
        tuning: Tuning,
        cubin: impl Fn(&ModuleSource) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let mut modules = Vec::new();
        for module in modules::all(&specs, &tuning) {
            let code = cubin(&module).context(module.file)?;
            modules.push((module, code));
        }
        Ok(Self { specs, tuning, modules })
    }

    pub fn modules(&self) -> &[(ModuleSource, Vec<u8>)] {
        &self.modules
    }
}

fn cubin(module: &ModuleSource, gpu: &GpuInfo, variant: &Variant) -> Result<Vec<u8>> {
    let Compiled { cubin, log } = compile(module, gpu.architecture(), variant)?;
    tracing::debug!("compiled {}: {log}", module.file);
    Ok(cubin)
}

fn compile(module: &ModuleSource, architecture: i32, variant: &Variant) -> Result<Compiled> {
    let main = format!("#include \"{}\"\n", module.file);
    nvrtc::compile(&main, &variant.sources(), &options(module, architecture, variant))
}

fn options(module: &ModuleSource, architecture: i32, variant: &Variant) -> Vec<String> {
    let mut options =
        ["--std=c++17", "--generate-line-info", "--ptxas-options=-v"].map(String::from).to_vec();
    options.extend_from_slice(&module.macros);
    // A variant may name its own, such as sm_90a, and NVRTC takes only one.
    if !variant.nvrtc_options.iter().any(|option| option.starts_with(ARCHITECTURE_OPTION)) {
        options.push(format!("{ARCHITECTURE_OPTION}sm_{architecture}"));
    }
    options.extend_from_slice(&variant.nvrtc_options);
    options
}
