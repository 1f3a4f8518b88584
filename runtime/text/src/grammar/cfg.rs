//! A context-free grammar under construction, and its translation for llguidance's Earley parser.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use inferrum_engine::TokenId;
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use llguidance::earley::lexerspec::{LexemeIdx, LexerSpec};
use llguidance::earley::{Grammar, SymbolProps};

use super::fuel::Fuel;

/// llguidance numbers symbols with 16 bits.
const MAX_SYMBOLS: usize = 60_000;
const FUEL_PER_SYMBOL: usize = 16;
/// llguidance compares each new lexeme with all earlier ones.
const FUEL_PER_LEXEME: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol(usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lexeme {
    /// Goes on for as long as its regex can. The lexer never backtracks.
    Greedy(ExprRef),
    /// Ends as soon as its regex matches, and ends the lexemes that compete with it.
    Lazy(ExprRef),
    Token(TokenId),
}

/// How often something may occur.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    pub fn intersect(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn contains(self, count: usize) -> bool {
        self.min <= count && self.has_room_for(count)
    }

    pub fn has_room_for(self, count: usize) -> bool {
        self.max.is_none_or(|max| count <= max)
    }

    /// How many more may follow the first `count`.
    pub fn after(self, count: usize) -> Self {
        let less = |bound: usize| bound.saturating_sub(count);
        Self { min: less(self.min), max: self.max.map(less) }
    }
}

#[derive(Default)]
struct Definition {
    lexeme: Option<Lexeme>,
    rules: Vec<Vec<Symbol>>,
}

pub struct Cfg<'a> {
    fuel: &'a Fuel<'a>,
    definitions: Vec<Definition>,
    terminals: HashMap<Lexeme, Symbol>,
}

impl<'a> Cfg<'a> {
    pub fn new(fuel: &'a Fuel<'a>) -> Self {
        Self { fuel, definitions: Vec::new(), terminals: HashMap::new() }
    }

    pub fn symbol_count(&self) -> usize {
        self.definitions.len()
    }

    /// A symbol that derives nothing until it is given rules.
    pub fn nonterminal(&mut self) -> Result<Symbol> {
        self.fuel.spend(FUEL_PER_SYMBOL)?;
        self.definitions.push(Definition::default());
        Ok(Symbol(self.definitions.len() - 1))
    }

    pub fn add_rule(&mut self, symbol: Symbol, rule: &[Symbol]) -> Result<()> {
        self.fuel.spend(4 + rule.len())?;
        self.definitions[symbol.0].rules.push(rule.to_vec());
        Ok(())
    }

    /// The lexeme must match something.
    pub fn terminal(&mut self, lexeme: Lexeme) -> Result<Symbol> {
        if let Some(&known) = self.terminals.get(&lexeme) {
            return Ok(known);
        }
        self.fuel.spend(FUEL_PER_LEXEME)?;
        let symbol = self.nonterminal()?;
        self.definitions[symbol.0].lexeme = Some(lexeme);
        self.terminals.insert(lexeme, symbol);
        Ok(symbol)
    }

    pub fn choice(&mut self, rules: &[impl AsRef<[Symbol]>]) -> Result<Symbol> {
        let symbol = self.nonterminal()?;
        rules.iter().try_for_each(|rule| self.add_rule(symbol, rule.as_ref()))?;
        Ok(symbol)
    }

    pub fn sequence(&mut self, symbols: &[Symbol]) -> Result<Symbol> {
        self.choice(&[symbols])
    }

    pub fn optional(&mut self, symbols: &[Symbol]) -> Result<Symbol> {
        self.choice(&[symbols, &[]])
    }

    /// It takes a number of rules that is logarithmic in the count.
    pub fn repeat(&mut self, symbols: &[Symbol], count: Count) -> Result<Symbol> {
        let item = self.sequence(symbols)?;
        let needed = self.exactly(item, count.min)?;
        let more = match count.max {
            Some(max) if max < count.min => self.nonterminal()?,
            Some(max) => self.at_most(item, max - count.min)?,
            None => {
                let any_number = self.sequence(&[])?;
                self.add_rule(any_number, &[any_number, item])?;
                any_number
            }
        };
        self.sequence(&[needed, vec![more]].concat())
    }

    fn exactly(&mut self, item: Symbol, count: usize) -> Result<Vec<Symbol>> {
        if count < 4 {
            return Ok(vec![item; count]);
        }
        let pair = self.sequence(&[item, item])?;
        Ok([self.exactly(pair, count / 2)?, vec![item; count % 2]].concat())
    }

    fn at_most(&mut self, item: Symbol, count: usize) -> Result<Symbol> {
        if count == 0 {
            return self.sequence(&[]);
        }
        if count.is_multiple_of(2) {
            let others = self.at_most(item, count - 1)?;
            return self.optional(&[item, others]);
        }
        let pair = self.sequence(&[item, item])?;
        let pairs = self.at_most(pair, count / 2)?;
        self.choice(&[&[pairs, item][..], &[pairs]])
    }

    /// Which symbols derive a finite text.
    pub fn productive(&self) -> HashSet<Symbol> {
        // For each rule, its symbol and how many of its parts are not yet known to be productive.
        let mut rules = Vec::new();
        let mut uses = vec![Vec::new(); self.definitions.len()];
        let mut found = Vec::new();
        for (index, definition) in self.definitions.iter().enumerate() {
            if definition.lexeme.is_some() || definition.rules.iter().any(Vec::is_empty) {
                found.push(Symbol(index));
            }
            for rule in &definition.rules {
                rule.iter().for_each(|part| uses[part.0].push(rules.len()));
                rules.push((Symbol(index), rule.len()));
            }
        }
        let mut productive = HashSet::new();
        while let Some(symbol) = found.pop() {
            if !productive.insert(symbol) {
                continue;
            }
            for &rule in &uses[symbol.0] {
                let (owner, unknown) = &mut rules[rule];
                *unknown -= 1;
                if *unknown == 0 {
                    found.push(*owner);
                }
            }
        }
        productive
    }

    /// A chain of symbols from `start`, each of which needs the next, and none of which is
    /// productive. It is empty if `start` is productive.
    pub fn dead_end(&self, start: Symbol, productive: &HashSet<Symbol>) -> Vec<Symbol> {
        let mut chain = Vec::new();
        let mut seen = HashSet::new();
        let mut next = Some(start).filter(|start| !productive.contains(start));
        while let Some(symbol) = next.filter(|&symbol| seen.insert(symbol)) {
            chain.push(symbol);
            let mut parts = self.definitions[symbol.0].rules.iter().flatten().copied();
            next = parts.find(|part| !productive.contains(part));
        }
        chain
    }

    /// Leaves out the rules that can never be completed, since a mask must not lead into them.
    pub fn finish(&self, start: Symbol, regexes: RegexBuilder) -> Result<(Grammar, LexerSpec)> {
        let productive = self.productive();
        let mut lexer = LexerSpec::new()?;
        lexer.regex_builder = regexes;
        lexer.setup_lexeme_class(RegexAst::NoMatch)?;

        let mut grammar = Grammar::new(None);
        let root = SymbolProps { is_start: true, ..SymbolProps::default() };
        let mut translated = HashMap::from([(start, grammar.fresh_symbol_ext("start", root))]);
        let mut pending = vec![start];
        while let Some(symbol) = pending.pop() {
            ensure!(grammar.num_symbols() <= MAX_SYMBOLS, "its grammar is too large");
            let Definition { lexeme, rules } = &self.definitions[symbol.0];
            if let Some(lexeme) = *lexeme {
                let index = add_lexeme(&mut lexer, lexeme)?;
                grammar.make_terminal(translated[&symbol], index, &lexer)?;
            }
            let is_live = |rule: &&Vec<Symbol>| rule.iter().all(|part| productive.contains(part));
            for rule in rules.iter().filter(is_live) {
                let translate = |&part: &Symbol| {
                    *translated.entry(part).or_insert_with(|| {
                        pending.push(part);
                        grammar.fresh_symbol_ext(&part.0.to_string(), SymbolProps::default())
                    })
                };
                let parts = rule.iter().map(translate).collect();
                grammar.add_rule(translated[&symbol], parts)?;
            }
        }
        Ok((grammar, lexer))
    }
}

fn add_lexeme(lexer: &mut LexerSpec, lexeme: Lexeme) -> Result<LexemeIdx> {
    let name = String::new();
    match lexeme {
        Lexeme::Greedy(regex) => {
            lexer.add_greedy_lexeme(name, RegexAst::ExprRef(regex), false, None, usize::MAX)
        }
        Lexeme::Lazy(regex) => {
            let body = RegexAst::ExprRef(regex);
            lexer.add_rx_and_stop(name, body, RegexAst::EmptyString, true, usize::MAX, false)
        }
        Lexeme::Token(token) => lexer.add_special_token(name, vec![token..=token]),
    }
}
