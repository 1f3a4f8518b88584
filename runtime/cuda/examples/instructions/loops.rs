//! Finds the innermost loops of a kernel in nvdisasm's listing, by following its branches.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use anyhow::{Context, Result, ensure};

/// An innermost loop that multiplies on the tensor cores.
#[derive(Debug, PartialEq, Eq)]
pub struct Loop {
    pub mma: usize,
    /// All of them: both sides of every branch, wherever they lie, and also NOPs.
    pub instructions: usize,
    /// Those on the shortest way round that leaves out no `mma` and no `cp.async`.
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
        let work = code().filter(|(_, it)| it.is_mma() || it.opcode == "LDGSTS").map(|(at, _)| at);
        let mut stops = vec![head];
        stops.extend(work.filter(|&at| at != head));
        stops.push(head);
        let legs = stops.windows(2).map(|leg| self.distance(leg[0], leg[1], body));
        Ok(Loop {
            mma: code().filter(|(_, instruction)| instruction.is_mma()).count(),
            instructions: body.len(),
            shortest_turn: legs.sum::<Option<usize>>().context("a loop has no way round")?,
        })
    }

    /// In at least one step, and without leaving the loop.
    fn distance(&self, from: usize, to: usize, body: &Body) -> Option<usize> {
        let mut unseen = body.clone();
        let mut pending = VecDeque::from([(from, 0)]);
        while let Some((at, steps)) = pending.pop_front() {
            if self.successors[at].contains(&to) {
                return Some(steps + 1);
            }
            let fresh = self.successors[at].iter().filter(|&next| unseen.remove(next));
            pending.extend(fresh.map(|&next| (next, steps + 1)));
        }
        None
    }
}
