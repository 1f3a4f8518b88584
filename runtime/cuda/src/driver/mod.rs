//! Owned handles to CUDA's objects, over cudarc's bindings.
//!
//! cudarc's own safe layer does not suit graphs: it records events behind the caller's back,
//! allocates from stream-ordered pools, and reports an error in a drop from some later call.

mod blas;
mod gpu;
pub(crate) mod launch;
mod libraries;
mod memory;
mod module;
mod nccl;
pub(crate) mod nvrtc;
mod stream;

use std::ffi::CStr;

use anyhow::{Result, anyhow};
use cudarc::driver::DriverError;

pub(crate) use self::blas::{Blas, Product};
pub use self::gpu::{Gpu, GpuInfo, OpenError};
pub(crate) use self::libraries::Version;
pub use self::memory::Allocated;
pub(crate) use self::memory::{Address, DeviceMemory, Pinned};
pub(crate) use self::module::{Geometry, Kernel, Module};
pub(crate) use self::nccl::Comm;
pub use self::nccl::{ask_nccl, set_nccl_defaults};
pub(crate) use self::stream::{Event, Graph, Stream};

trait DriverResult<T> {
    /// Says what could not be done, and gives the driver's own words for why.
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, DriverError> {
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| anyhow!("cannot {action}: {}", describe(error)))
    }
}

fn describe(error: DriverError) -> String {
    let text = |text: Result<&CStr, _>| text.ok().map(|text| text.to_string_lossy().into_owned());
    match (text(error.error_string()), text(error.error_name())) {
        (Some(meaning), Some(name)) => format!("{meaning} ({name})"),
        _ => format!("CUDA error {}", error.0 as u32),
    }
}
