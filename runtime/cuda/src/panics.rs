//! Panics as errors. cudarc panics when a library lacks a function, on whichever thread calls it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, bail};

/// Runs `work`. After an error, what it was changing must not be relied on.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        bail!("a thread panicked: {}", message.unwrap_or("it left no message"))
    })
}
