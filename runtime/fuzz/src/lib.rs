//! A target for each parser of bytes that come from outside. It panics on an input that breaks one
//! of that parser's promises.
//!
//! `corpus` has each target's seeds, and every input that has ever found a fault.

mod body;
mod models;
pub mod mutate;
mod reply;
mod schema;
mod transfer;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 4] = [
    Target { name: "body", check: body::check },
    Target { name: "reply", check: reply::check },
    Target { name: "schema", check: schema::check },
    Target { name: "transfer", check: transfer::check },
];

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use inferrum_testing::walk;

    use super::*;

    #[test]
    fn every_seed_is_accepted_and_no_finding_breaks_a_promise_again() {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
        for target in TARGETS {
            let files = walk(&corpus.join(target.name));
            assert!(!files.is_empty(), "{} has no seed", target.name);
            for file in files {
                println!("{}", file.display());
                let is_accepted = (target.check)(&fs::read(&file).unwrap());
                let is_seed = file.file_name().unwrap().to_string_lossy().starts_with("seed");
                assert!(is_accepted || !is_seed, "{} is refused", file.display());
            }
        }
    }
}
