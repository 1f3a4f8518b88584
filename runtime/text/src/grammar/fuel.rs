//! Bounds the work of compiling one request's grammar, and ends it when its client has left.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};

/// A unit is about the work of one look-up in a small table.
pub struct Fuel<'a> {
    left: Cell<usize>,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Fuel<'a> {
    pub fn new(units: usize, is_cancelled: &'a dyn Fn() -> bool) -> Self {
        Self { left: Cell::new(units), is_cancelled }
    }

    pub fn spend(&self, units: usize) -> Result<()> {
        ensure!(!(self.is_cancelled)(), "the request was cancelled");
        let left = self.left.get().checked_sub(units);
        self.left.set(left.context("its subschemas combine in too many ways")?);
        Ok(())
    }
}
