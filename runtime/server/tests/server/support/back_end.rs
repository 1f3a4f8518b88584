//! The device under a test that holds on both.

use std::path::Path;

use super::{Emulator, Server};

pub enum BackEnd {
    Cpu,
    Emulator(Emulator),
}

impl BackEnd {
    /// Steps are short, since the emulator captures a graph for each size.
    pub fn start(&self, model: &Path, flags: &[&str]) -> Server {
        let flags = [flags, &["--max-num-batched-tokens=32"]].concat();
        match self {
            Self::Cpu => Server::start(model, &flags),
            Self::Emulator(emulator) => emulator.start(model, &flags),
        }
    }
}
