//! Gives libFuzzer the target that `FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

use inferrum_fuzz::{TARGETS, Target, mutate};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::prelude::*;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    // libfuzzer-sys would abort on every panic, even one of llguidance's that the runtime catches
    // and reports. It still aborts on one that leaves the target.
    drop(std::panic::take_hook());
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is not set");
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names no target")
});

fuzz_target!(|bytes: &[u8]| {
    (TARGET.check)(bytes);
});

fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = StdRng::seed_from_u64(seed.into());
    let json = random.random_ratio(2, 3).then(|| mutate::json(&buffer[..size], &mut random));
    match json.flatten().filter(|json| json.len() <= max_size) {
        Some(json) => {
            buffer[..json.len()].copy_from_slice(&json);
            json.len()
        }
        None => fuzzer_mutate(buffer, size, max_size),
    }
});
