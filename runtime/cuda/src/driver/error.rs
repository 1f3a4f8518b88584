//! The driver's errors, in words.

use std::ffi::CStr;

use anyhow::{Result, anyhow};
use cudarc::driver::DriverError;

pub(super) trait DriverResult<T> {
    /// Says what could not be done, and gives the driver's own words for why.
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, DriverError> {
    fn or_cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| anyhow!("cannot {action}: {}", describe(error)))
    }
}

pub(super) fn describe(error: DriverError) -> String {
    let text = |text: Result<&CStr, _>| text.ok().map(|text| text.to_string_lossy().into_owned());
    match (text(error.error_string()), text(error.error_name())) {
        (Some(meaning), Some(name)) => format!("{meaning} ({name})"),
        _ => format!("CUDA error {}", error.0 as u32),
    }
}
