//! The benchmark of instructions finds the loops of a listing, and counts all of each.

#[path = "../examples/instructions/loops.rs"]
mod loops;

use anyhow::Result;
use loops::Loop;

/// `code` has a label or an instruction between each two bars.
fn loops_of(code: &str) -> Result<Vec<Loop>> {
    let line = |text: &str| match text.trim() {
        label if label.ends_with(':') => format!("{label}\n"),
        instruction => format!("        /*0000*/    {instruction} ;\n"),
    };
    let listing = format!("\n.text.kernel:\n{}", String::from_iter(code.split('|').map(line)));
    Ok(loops::of_kernels(&listing)?.remove("kernel").unwrap())
}

#[test]
fn only_the_innermost_loop_that_multiplies_is_counted() {
    let code = "S2R R0 | outer: | MOV R1 | inner: | HMMA.16816 R4 | NOP | @P0 BRA `(inner)
        | HMMA.16816 R4 | plain: | FADD R2 | @P1 BRA `(plain) | @P2 BRA `(outer) | EXIT";
    assert_eq!(loops_of(code).unwrap(), [Loop { mma: 1, instructions: 3, shortest_turn: 3 }]);
}

#[test]
fn the_shortest_turn_skips_a_mask_but_not_a_copy() {
    let code = "S2R R0 | head: | @P0 BRA `(copied) | LEA R1 | LDGSTS.E [R1] | copied: | HMMA R4
        | BRA P1, `(masked) | ISETP P2 | FSEL R4 | masked: | @P3 BRA `(done) | HMMA R8
        | BRA `(head) | done: | HMMA R8 | EXIT";
    assert_eq!(loops_of(code).unwrap(), [Loop { mma: 2, instructions: 10, shortest_turn: 8 }]);
}

#[test]
fn a_branch_that_lies_after_the_loop_is_part_of_it() {
    let code = "S2R R0 | head: | @P0 BRA `(rare) | back: | HMMA R4 | @P1 BRA `(head) | EXIT
        | rare: | FSEL R4 | BRA `(back) | end: | BRA `(end) | NOP";
    assert_eq!(loops_of(code).unwrap(), [Loop { mma: 1, instructions: 5, shortest_turn: 3 }]);
}

#[test]
fn what_cannot_be_followed_is_an_error() {
    for (step, cause) in [("CALL.REL `(other)", "a call"), ("@P1 BRA `(lost)", "lost is missing")] {
        let code = format!("S2R R0 | head: | HMMA R4 | {step} | @P0 BRA `(head) | EXIT");
        let error = format!("{:#}", loops_of(&code).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}
