//! Gives a symbol and its rules to each list of schemas that some value must fit.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexSet;
use llguidance::derivre::ExprRef;
use serde_json::Value;

use super::containers::{Container, Member, Punctuation};
use super::merge::{Alternative, Schemas};
use super::node::{Literal, NodeId, Nodes, Strictness, Types};
use super::numbers::Domain;
use super::{keys, one_of, parse, scalars};
use crate::grammar::cfg::{Cfg, Count, Lexeme, Symbol};
use crate::grammar::fuel::Fuel;
use crate::grammar::regexes::Regexes;

/// A whole schema.
#[derive(Clone, Copy)]
pub struct Root {
    pub symbol: Symbol,
    pub node: NodeId,
}

/// The part of a request's grammar that its schemas make.
pub struct JsonGrammar<'a> {
    pub cfg: Cfg<'a>,
    pub punctuation: Punctuation,
    /// Some keys or items must differ from each other in a way that no grammar can express.
    pub needs_duplicate_check: bool,
    schemas: Schemas<'a>,
    known: Known,
    /// A node for each value's symbol, to say in an error where it is.
    origins: HashMap<Symbol, NodeId>,
}

#[derive(Default)]
struct Known {
    values: HashMap<Vec<NodeId>, Symbol>,
    /// Values that have a symbol and no rules yet.
    pending: Vec<(Symbol, Vec<NodeId>)>,
    scalars: HashMap<(Vec<NodeId>, Types), ExprRef>,
    arrays: HashMap<Vec<NodeId>, Symbol>,
    /// By their nodes and the tags that they need.
    objects: HashMap<(Vec<NodeId>, Vec<String>), Symbol>,
}

impl<'a> JsonGrammar<'a> {
    pub fn new(fuel: &'a Fuel<'a>) -> Result<Self> {
        let mut cfg = Cfg::new(fuel);
        let mut schemas = Schemas::new(fuel)?;
        Ok(Self {
            punctuation: Punctuation::new(&mut cfg, &mut schemas.regexes)?,
            cfg,
            needs_duplicate_check: false,
            schemas,
            known: Known::default(),
            origins: HashMap::new(),
        })
    }

    pub fn into_parts(self) -> (Cfg<'a>, Regexes<'a>, Nodes) {
        (self.cfg, self.schemas.regexes, self.schemas.nodes)
    }

    /// Adds the values that fit `schema`, and also `restriction` if there is one.
    pub fn add(
        &mut self,
        schema: &Value,
        restriction: Option<&Value>,
        strictness: Strictness,
    ) -> Result<Root> {
        let Schemas { nodes, regexes, .. } = &mut self.schemas;
        let parse = |json| parse::parse(json, strictness, nodes, regexes);
        let roots =
            [schema].into_iter().chain(restriction).map(parse).collect::<Result<Vec<_>>>()?;
        let root = Root { node: roots[0], symbol: self.value(roots)? };
        while let Some((symbol, schemas)) = self.known.pending.pop() {
            if let Err(error) = self.define(symbol, &schemas) {
                // Another schema must not reuse a symbol that lacks some of its rules.
                self.known = Known::default();
                return Err(error);
            }
        }
        Ok(root)
    }

    /// Fails if no value fits `root`, and names the innermost subschema that is to blame.
    pub fn check_satisfiable(&self, root: Root, productive: &HashSet<Symbol>) -> Result<()> {
        let dead_end = self.cfg.dead_end(root.symbol, productive);
        match dead_end.iter().rev().find_map(|symbol| self.origins.get(symbol)) {
            Some(&node) => Err(self.schemas.nodes.error(node, None, "no value fits it")),
            None => Ok(()),
        }
    }

    fn value(&mut self, schemas: Vec<NodeId>) -> Result<Symbol> {
        self.schemas.fuel.spend(1 + schemas.len())?;
        if let Some(&known) = self.known.values.get(&schemas) {
            return Ok(known);
        }
        let symbol = self.cfg.nonterminal()?;
        self.origins.extend(schemas.first().map(|&node| (symbol, node)));
        self.known.values.insert(schemas.clone(), symbol);
        self.known.pending.push((symbol, schemas));
        Ok(symbol)
    }

    fn define(&mut self, symbol: Symbol, schemas: &[NodeId]) -> Result<()> {
        let mut scalars = Vec::new();
        let mut parts = IndexSet::new();
        for alternative in self.schemas.alternatives(schemas)?.iter() {
            let tags = one_of::needed_tags(&mut self.schemas, alternative)?;
            if alternative.types.meets(Types::SCALAR) {
                scalars.push(self.scalars(alternative)?);
            }
            if alternative.types.meets(Types::ARRAY) {
                parts.insert(self.array(self.ruling(alternative, Types::ARRAY)?)?);
            }
            if alternative.types.meets(Types::OBJECT) {
                parts.insert(self.object(self.ruling(alternative, Types::OBJECT)?, tags)?);
            }
        }
        let scalars = self.schemas.regexes.union(&scalars)?;
        if scalars != ExprRef::NO_MATCH {
            parts.insert(self.cfg.terminal(Lexeme::Greedy(scalars))?);
        }
        parts.into_iter().try_for_each(|part| self.cfg.add_rule(symbol, &[part]))
    }

    /// The nodes that say something about `types`. Without the others, more lists are equal.
    fn ruling(&self, alternative: &Alternative, types: Types) -> Result<Vec<NodeId>> {
        self.schemas.fuel.spend(1 + alternative.nodes.len())?;
        let nodes = alternative.nodes.iter().copied();
        Ok(nodes.filter(|&id| self.schemas.nodes[id].has_rules_for(types)).collect())
    }

    fn scalars(&mut self, alternative: &Alternative) -> Result<ExprRef> {
        let types = alternative.types & Types::SCALAR;
        let key = (self.ruling(alternative, types)?, types);
        if let Some(&known) = self.known.scalars.get(&key) {
            return Ok(known);
        }
        let regex = scalars::regex(&mut self.schemas, &key.0, types)?;
        self.known.scalars.insert(key, regex);
        Ok(regex)
    }

    fn array(&mut self, nodes: Vec<NodeId>) -> Result<Symbol> {
        if let Some(&known) = self.known.arrays.get(&nodes) {
            return Ok(known);
        }
        let arrays = || self.schemas.nodes.arrays(&nodes);
        let size = arrays().map(|rules| rules.length).fold(Count::default(), Count::intersect);
        let prefix_length = arrays().map(|rules| rules.prefix_items.len()).max().unwrap_or(0);
        self.schemas.fuel.spend(prefix_length * nodes.len())?;
        let item = |index| arrays().filter_map(|rules| rules.item(index)).collect::<Vec<_>>();
        let prefix: Vec<_> = (0..prefix_length).map(item).collect();
        let rest = item(prefix_length);

        let symbol = self.cfg.nonterminal()?;
        let brackets = self.punctuation.square;
        let comma = self.punctuation.comma;
        if let Some(values) = self.unique_items(&nodes, &prefix, &rest, size)? {
            let values =
                values.iter().map(|value| self.literal(value)).collect::<Result<Vec<_>>>()?;
            Container { cfg: &mut self.cfg, symbol, brackets, comma, size }
                .set(&values)
                .map_err(|problem| self.schemas.nodes.blame(&nodes, problem))?;
        } else {
            let prefix =
                prefix.into_iter().map(|item| self.value(item)).collect::<Result<Vec<_>>>()?;
            let rest = self.value(rest)?;
            Container { cfg: &mut self.cfg, symbol, brackets, comma, size }.tuple(&prefix, rest)?;
        }
        self.known.arrays.insert(nodes, symbol);
        Ok(symbol)
    }

    /// Sees to a strict schema's `uniqueItems`. It returns the values if they can be listed, since the
    /// grammar can then keep them apart. Other items are left to the duplicate check, which makes the
    /// model extend an item that it is about to repeat, so it must be possible to extend every item.
    fn unique_items(
        &mut self,
        nodes: &[NodeId],
        prefix: &[Vec<NodeId>],
        rest: &[NodeId],
        size: Count,
    ) -> Result<Option<IndexSet<Literal>>> {
        let is_unique = |id: &&NodeId| {
            self.schemas.nodes[**id].array.as_ref().is_some_and(|rules| rules.has_unique_items)
        };
        let Some(&owner) = nodes.iter().find(is_unique) else { return Ok(None) };
        // A set multiplies the rules of its items, so a lenient schema allows repeats.
        if !self.is_strict(nodes) || !size.has_room_for(2) {
            return Ok(None);
        }
        let ways = self.schemas.alternatives(rest)?;
        if prefix.is_empty() {
            if let Some(values) = self.all_values(&ways)? {
                return Ok(Some(values));
            }
            if ways.iter().all(|way| self.can_always_be_extended(way)) {
                self.needs_duplicate_check = true;
                return Ok(None);
            }
        }
        let problem = "the items must be an enum, booleans, a range of up to 256 integers, \
            or strings or integers with no upper limit";
        Err(self.schemas.nodes.error(owner, Some("uniqueItems"), problem))
    }

    fn all_values(&mut self, ways: &[Alternative]) -> Result<Option<IndexSet<Literal>>> {
        let mut values = IndexSet::new();
        for way in ways {
            one_of::needed_tags(&mut self.schemas, way)?;
            match scalars::few_values(&mut self.schemas, &way.nodes, way.types)? {
                Some(literals) => values.extend(literals),
                None => return Ok(None),
            }
        }
        Ok(Some(values))
    }

    fn can_always_be_extended(&self, way: &Alternative) -> bool {
        let mut nodes = way.nodes.iter().map(|&id| &self.schemas.nodes[id]);
        let integers = scalars::range(&self.schemas, &way.nodes, Domain::Integers);
        (way.types == Types::STRING || way.types == Types::INTEGER)
            && integers.max.is_none()
            && integers.min.is_none_or(|min| !min.is_negative)
            && integers.steps.is_empty()
            && nodes.all(|node| {
                let string = node.string.as_ref();
                node.literals.is_none()
                    && string.is_none_or(|it| it.length.max.is_none() && it.regexes.is_empty())
            })
    }

    fn object(&mut self, nodes: Vec<NodeId>, tags: Vec<String>) -> Result<Symbol> {
        let key = (nodes, tags);
        if let Some(&known) = self.known.objects.get(&key) {
            return Ok(known);
        }
        let (nodes, tags) = &key;
        let symbol = self.cfg.nonterminal()?;
        if let Some(keys) = keys::of(&mut self.schemas, nodes, tags)? {
            self.define_object(symbol, keys, nodes)
                .map_err(|problem| self.schemas.nodes.blame(nodes, problem))?;
        }
        self.known.objects.insert(key, symbol);
        Ok(symbol)
    }

    fn define_object(&mut self, symbol: Symbol, keys: keys::Keys, nodes: &[NodeId]) -> Result<()> {
        let Punctuation { comma, colon, braces, .. } = self.punctuation;
        let mut members = Vec::new();
        for key in keys.named {
            let name = self.literal(&Literal::String(key.name))?;
            let symbols = vec![name, colon, self.value(key.schemas)?];
            members.push(Member { symbols, is_required: key.is_required });
        }
        let mut free_members = Vec::new();
        for keys in keys.free {
            let name = self.schemas.regexes.json_string(keys.regex)?;
            let name = self.cfg.terminal(Lexeme::Greedy(name))?;
            free_members.push([name, colon, self.value(keys.schemas)?]);
        }
        let size = self.object_size(nodes, &members);
        let mut rest = None;
        if !free_members.is_empty() {
            rest = Some(self.cfg.choice(&free_members)?);
            // A key that is written twice counts once towards `minProperties`.
            let required = members.iter().filter(|member| member.is_required).count();
            self.needs_duplicate_check |= self.is_strict(nodes) && size.min > required + 1;
        }
        Container { cfg: &mut self.cfg, symbol, brackets: braces, comma, size }
            .selection(&members, rest)
    }

    fn is_strict(&self, nodes: &[NodeId]) -> bool {
        nodes.iter().any(|&id| self.schemas.nodes[id].strictness == Strictness::Strict)
    }

    /// Counting optional members multiplies their rules, so a lenient schema does not count them.
    fn object_size(&self, nodes: &[NodeId], members: &[Member]) -> Count {
        if !self.is_strict(nodes) && members.iter().any(|member| !member.is_required) {
            return Count::default();
        }
        let sizes = self.schemas.nodes.objects(nodes).map(|rules| rules.size);
        sizes.fold(Count::default(), Count::intersect)
    }

    fn literal(&mut self, literal: &Literal) -> Result<Symbol> {
        let regex = self.schemas.regexes.literal(&literal.to_json())?;
        self.cfg.terminal(Lexeme::Greedy(regex))
    }
}
