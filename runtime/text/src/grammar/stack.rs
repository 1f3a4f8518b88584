//! Schemas and regexes are walked by recursion, and a stack that overflows ends the process.

use std::thread;

use anyhow::{Result, anyhow};

/// Well above what a debug build needs at the limits on schemas. Pages that are not reached cost
/// nothing.
const STACK_BYTES: usize = 256 << 20;

pub fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        let worker = builder.spawn_scoped(scope, work)?;
        worker.join().map_err(|_| anyhow!("the grammar's thread panicked"))
    })
}
