//! Weight matrices, laid out so that a GEMM reads memory in one straight line.

mod panels;
mod strips;

use anyhow::Result;
use inferrum_model::Linear;

pub(crate) use self::panels::{CodeLine, Panel, Panels, Shape};
pub(crate) use self::strips::{Line, STRIP_PANELS, STRIP_WIDTH, Strips};
use crate::memory::Arena;
use crate::pool::Pool;

pub struct Matrix {
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    pub(crate) layout: Layout,
}

pub(crate) enum Layout {
    Plain(Strips),
    Packed(Panels),
}

impl Matrix {
    pub(crate) fn load(pool: &mut Pool, arena: &mut Arena, linear: &Linear) -> Result<Self> {
        let layout = match linear.packing() {
            None => Layout::Plain(Strips::load(pool, arena, linear)?),
            Some(packing) => Layout::Packed(Panels::load(pool, arena, linear, packing)?),
        };
        Ok(Self { outputs: linear.outputs(), inputs: linear.inputs(), layout })
    }

    /// Unpacks one output's weights. That is how a tied embedding is held only once.
    pub(crate) fn copy_row(&self, row: usize, out: &mut [f32]) {
        match &self.layout {
            Layout::Plain(strips) => strips.copy_row(row, out),
            Layout::Packed(panels) => panels.copy_row(row, out),
        }
    }
}
