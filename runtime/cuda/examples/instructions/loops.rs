//! Finds the innermost loops of a kernel in nvdisasm's listing, by following its branches.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};

/// An innermost loop that multiplies on the tensor cores.
#[derive(Debug, PartialEq, Eq)]
pub struct Loop {
    pub mma: usize,
    /// All of them: both sides of every branch, wherever they lie, and also NOPs.
    pub instructions: usize,
    /// Those on the shortest way round that has as many `mma` and `cp.async` as any.
    pub shortest_turn: usize,
}

/// The loops of each kernel in the output of `nvdisasm --print-code`.
pub fn of_kernels(listing: &str) -> Result<BTreeMap<&str, Vec<Loop>>> {
    let kernels = listing.split("\n.text.").skip(1).filter_map(|text| text.split_once(':'));
    kernels
        .map(|(name, code)| {
            let loops = Kernel::parse(code).and_then(|kernel| kernel.loops());
            Ok((name, loops.with_context(|| format!("in the kernel {name}"))?))
        })
        .collect()
}

struct Instruction<'a> {
    is_predicated: bool,
    /// Without its modifiers.
    opcode: &'a str,
    operands: &'a str,
}

impl<'a> Instruction<'a> {
    /// From a line such as ``/*0a30*/ @!P0 BRA.U `(.L_x_3) ;``.
    fn parse(line: &'a str) -> Option<Self> {
        let first_word = |text: &'a str| text.split_once(' ').unwrap_or((text, ""));
        let (_address, text) = line.strip_prefix("/*")?.split_once("*/")?;
        let text = text.strip_suffix(';')?.trim();
        let is_predicated = text.starts_with('@');
        let (name, operands) = first_word(if is_predicated { first_word(text).1 } else { text });
        Some(Self { is_predicated, opcode: name.split('.').next()?, operands })
    }

    fn target(&self) -> Option<&'a str> {
        let (_, label) = self.operands.split_once("`(").filter(|_| self.opcode == "BRA")?;
        label.split(')').next()
    }

    fn falls_through(&self) -> bool {
        let always_leaves = match self.opcode {
            // An operand before the target is a condition.
            "BRA" => self.operands.starts_with('`'),
            opcode => matches!(opcode, "EXIT" | "RET"),
        };
        self.is_predicated || !always_leaves
    }

    fn is_mma(&self) -> bool {
        self.opcode.ends_with("MMA")
    }
}

/// Instructions are named by their index, and the kernel starts at 0.
struct Kernel<'a> {
    code: Vec<Instruction<'a>>,
    successors: Vec<Vec<usize>>,
    predecessors: Vec<Vec<usize>>,
}

type Body = BTreeSet<usize>;

impl<'a> Kernel<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let mut code = Vec::new();
        let mut labels = HashMap::new();
        for line in text.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, code.len());
            } else if line.starts_with("/*") {
                code.push(Instruction::parse(line).with_context(|| format!("cannot read {line}"))?);
            }
        }
        let mut successors = vec![Vec::new(); code.len()];
        let mut predecessors = successors.clone();
        for (from, instruction) in code.iter().enumerate() {
            let find = |label| labels.get(label).with_context(|| format!("{label} is missing"));
            let target = instruction.target().map(find).transpose()?.copied();
            let next = instruction.falls_through().then_some(from + 1);
            for to in target.into_iter().chain(next).filter(|&to| to < code.len()) {
                successors[from].push(to);
                predecessors[to].push(from);
            }
        }
        Ok(Self { code, successors, predecessors })
    }

    fn loops(&self) -> Result<Vec<Loop>> {
        let joins = (0..self.code.len()).filter(|&at| self.predecessors[at].len() > 1);
        let bodies: Vec<_> = joins.filter_map(|head| Some((head, self.body(head)?))).collect();
        let is_innermost = |head: usize, body: &Body| {
            bodies.iter().all(|(other, _)| *other == head || !body.contains(other))
        };
        let multiplies = |body: &Body| body.iter().any(|&at| self.code[at].is_mma());
        let wanted =
            bodies.iter().filter(|(head, body)| is_innermost(*head, body) && multiplies(body));
        wanted.map(|(head, body)| self.measure(*head, body)).collect()
    }

    /// The loop that begins at `head`, if any. An edge into `head` closes a loop if every way from
    /// the kernel's start to that edge passes `head`.
    fn body(&self, head: usize) -> Option<Body> {
        let leads_to = self.predecessors[head].iter().map(|&last| self.walk_back(last, head));
        let body: Body = leads_to.filter(|found| !found.contains(&0)).flatten().collect();
        (!body.is_empty()).then_some(body)
    }

    /// All that leads to `last`, going no further back than `head`.
    fn walk_back(&self, last: usize, head: usize) -> Body {
        let mut found = Body::from([head]);
        let mut pending = vec![last];
        while let Some(at) = pending.pop() {
            if found.insert(at) {
                pending.extend(&self.predecessors[at]);
            }
        }
        found
    }

    fn measure(&self, head: usize, body: &Body) -> Result<Loop> {
        let code = || body.iter().map(|&at| (at, &self.code[at]));
        ensure!(
            code().all(|(_, instruction)| !matches!(instruction.opcode, "CALL" | "BRX")),
            "a loop has a call or an indirect branch, and what they run cannot be counted"
        );
        Ok(Loop {
            mma: code().filter(|(_, instruction)| instruction.is_mma()).count(),
            instructions: body.len(),
            shortest_turn: self.shortest_turn(head, body).context("a loop has no way round")?,
        })
    }

    /// None if the body has a cycle that does not pass its head.
    fn shortest_turn(&self, head: usize, body: &Body) -> Option<usize> {
        // From each instruction back to the head: the most work, and the fewest steps that do it.
        let mut best: HashMap<usize, (Reverse<usize>, usize)> = HashMap::new();
        while !best.contains_key(&head) {
            let known = best.len();
            for &at in body.iter().rev() {
                let onward = self.successors[at].iter().filter(|next| body.contains(next));
                let way = |next: &usize| match *next == head {
                    true => Some((Reverse(0), 0)),
                    false => best.get(next).copied(),
                };
                let ways: Option<Vec<_>> = onward.map(way).collect();
                if let Some((Reverse(work), steps)) = ways.into_iter().flatten().min() {
                    let is_work = self.code[at].is_mma() || self.code[at].opcode == "LDGSTS";
                    best.insert(at, (Reverse(work + usize::from(is_work)), steps + 1));
                }
            }
            if best.len() == known {
                return None;
            }
        }
        Some(best[&head].1)
    }
}
