//! From a template's source to MiniJinja's instructions.
//!
//! MiniJinja has no hook for its operators, or for the lists that a template builds. So the
//! compiled instructions are rewritten to call ours.

use std::collections::BTreeMap;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use minijinja::machinery::{CodeGenerator, Instruction, Instructions, Token, parse, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::filters::{CONCAT, MODULO};
use super::limits::{CHECK_SIZE, CHECK_STORABLE, IS_CONTAINER};

/// Errors give it with their line.
const NAME: &str = "chat template";
/// The parser and the compiler recurse once for each link of a chain such as `1 + 1 + …`. Long
/// templates of real models have a few thousand of the tokens that can be such a link.
const MAX_TOKENS: usize = 30_000;
/// Enough for [`MAX_TOKENS`] in a debug build. Pages that are not reached cost nothing.
const STACK_BYTES: usize = 256 << 20;
/// In place of a slot in MiniJinja's cache of filters and tests.
const UNCACHED: u8 = !0;

pub struct Program {
    pub instructions: Instructions<'static>,
    pub blocks: BTreeMap<&'static str, Instructions<'static>>,
}

impl Program {
    pub fn compile(source: &str) -> Result<Self> {
        ensure!(!source.trim().is_empty(), "it is empty");
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        // The instructions borrow it, and a process keeps its templates until it ends.
        let source: &'static str = normalize(source, &syntax)?.leak();
        let compile = move || {
            let mut generator = CodeGenerator::new(NAME, source);
            generator.compile_stmt(&parse(source, NAME, syntax)?);
            let (instructions, blocks) = generator.finish();
            let blocks = blocks.iter().map(|(&name, block)| (name, rewrite(block))).collect();
            Ok(Self { instructions: rewrite(&instructions), blocks })
        };
        let builder = thread::Builder::new().name("template".to_owned()).stack_size(STACK_BYTES);
        builder.spawn(compile)?.join().map_err(|_| anyhow!("its compiler panicked"))?
    }
}

/// Respells what Python's Jinja reads and MiniJinja does not.
fn normalize(source: &str, syntax: &SyntaxConfig) -> Result<String> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut normalized = String::new();
    let mut copied = 0;
    let mut count = 0;
    let mut starts_tag = false;
    // The parser meets the same error, and reports it with its line.
    let tokens = tokenize(&source, false, syntax.clone()).map_while(Result::ok);
    for (token, span) in tokens {
        count += usize::from(can_link(&token));
        ensure!(count <= MAX_TOKENS, "it has more than {MAX_TOKENS} names and operators");
        let range = span.start_offset as usize..span.end_offset as usize;
        let respelt = match token {
            // The `generation` blocks of `transformers` only mark text for training.
            Token::Ident("generation") if starts_tag => Some("with".to_owned()),
            Token::Ident("endgeneration") if starts_tag => Some("endwith".to_owned()),
            Token::String(_) => Some(join_continued_lines(&source[range.clone()])),
            _ => None,
        };
        if let Some(respelt) = respelt {
            normalized.extend([&source[copied..range.start], &respelt]);
            copied = range.end;
        }
        starts_tag = matches!(token, Token::BlockStart);
    }
    Ok(normalized + &source[copied..])
}

/// Names, keywords and operators can. The rest only makes a template long, and not deep.
fn can_link(token: &Token) -> bool {
    use Token::*;
    let is_data = matches!(token, TemplateData(_) | Str(_) | String(_) | Int(_) | Float(_));
    let is_tag = matches!(token, BlockStart | BlockEnd | VariableStart | VariableEnd);
    let is_punctuation =
        matches!(token, Comma | Colon | Assign | ParenClose | BracketClose | BraceClose);
    !(is_data || is_tag || is_punctuation)
}

/// In a string, a backslash at the end of a line joins it to the next.
fn join_continued_lines(literal: &str) -> String {
    let between_escaped_backslashes = literal.split(r"\\").map(|part| part.replace("\\\n", ""));
    between_escaped_backslashes.collect::<Vec<_>>().join(r"\\")
}

fn rewrite(old: &Instructions<'static>) -> Instructions<'static> {
    let originals = || (0..).map_while(|index| old.get(index));
    // Where each instruction moves to, and then where the program ends.
    let mut moved = vec![0];
    let mut end = 0;
    for instruction in originals() {
        end += replacement(instruction.clone(), end).len() as u32;
        moved.push(end);
    }

    let mut new = Instructions::new(old.name(), old.source());
    for (index, instruction) in originals().enumerate() {
        let mut instruction = instruction.clone();
        if let Some(target) = jump_target(&mut instruction) {
            *target = moved[*target as usize];
        }
        let line = old.get_line(index as u32).unwrap_or(0) as u16;
        for instruction in replacement(instruction, moved[index]) {
            new.add_with_line(instruction, line);
        }
    }
    new
}

fn jump_target<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    match instruction {
        Instruction::Jump(target)
        | Instruction::JumpIfFalse(target)
        | Instruction::JumpIfFalseOrPop(target)
        | Instruction::JumpIfTrueOrPop(target)
        | Instruction::Iterate(target)
        | Instruction::BuildMacro(_, target, _) => Some(target),
        _ => None,
    }
}

/// What runs in place of `instruction`, from the index `start` on.
fn replacement(instruction: Instruction<'static>, start: u32) -> Vec<Instruction<'static>> {
    use Instruction::*;
    match instruction {
        Rem => vec![CallFunction(MODULO, Some(2))],
        StringConcat => vec![CallFunction(CONCAT, Some(2))],
        // The value lies under the namespace.
        SetAttr(_) => {
            let check = PerformTest(CHECK_STORABLE, Some(1), UNCACHED);
            vec![Swap, DupTop, check, DiscardTop, Swap, instruction]
        }
        // These can make a container. A string skips the filter, which would cost fuel by the byte.
        BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | Slice | ApplyFilter(..)
        | CallFunction(..) | CallMethod(..) | CallObject(_) => vec![
            instruction,
            DupTop,
            PerformTest(IS_CONTAINER, Some(1), UNCACHED),
            JumpIfFalse(start + 5),
            ApplyFilter(CHECK_SIZE, Some(1), UNCACHED),
        ],
        _ => vec![instruction],
    }
}
