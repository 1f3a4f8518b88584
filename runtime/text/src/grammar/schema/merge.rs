//! Multiplies out `allOf`, `anyOf`, `oneOf` and `$ref`, so that what a value must fit becomes a
//! choice among plain lists of nodes.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::node::{Literal, NodeId, Nodes, Part, Types};
use crate::grammar::fuel::Fuel;
use crate::grammar::regexes::Regexes;

/// One way to fit a schema: to have one of `types`, and to follow the own rules of all `nodes`.
#[derive(Clone, Default)]
pub struct Alternative {
    pub types: Types,
    pub nodes: Vec<NodeId>,
    /// The value must also fit none of the other branches of these.
    pub choices: Vec<OneOfChoice>,
    visited: HashSet<NodeId>,
}

#[derive(Clone)]
pub struct OneOfChoice {
    /// The node that has the `oneOf`.
    pub owner: NodeId,
    pub branches: Arc<[NodeId]>,
    pub chosen: usize,
}

/// The schemas of one request, and what has been worked out about them.
pub struct Schemas<'a> {
    pub nodes: Nodes,
    pub regexes: Regexes<'a>,
    pub fuel: &'a Fuel<'a>,
    merged: HashMap<Vec<NodeId>, Rc<[Alternative]>>,
}

impl<'a> Schemas<'a> {
    pub fn new(fuel: &'a Fuel<'a>) -> Result<Self> {
        let regexes = Regexes::new(fuel)?;
        Ok(Self { nodes: Nodes::default(), regexes, fuel, merged: HashMap::new() })
    }

    /// The ways to fit all of `schemas`.
    pub fn alternatives(&mut self, schemas: &[NodeId]) -> Result<Rc<[Alternative]>> {
        self.fuel.spend(1 + schemas.len())?;
        if let Some(known) = self.merged.get(schemas) {
            return Ok(Rc::clone(known));
        }
        let mut merger = Merger { nodes: &self.nodes, fuel: self.fuel, open: HashSet::new() };
        let mut alternatives = vec![Alternative::default()];
        for &schema in schemas {
            alternatives = merger.narrow(alternatives, schema)?;
        }
        let settle = |alternative| Alternative { visited: HashSet::new(), ..alternative };
        let alternatives: Rc<[_]> = alternatives.into_iter().map(settle).collect();
        self.merged.insert(schemas.to_vec(), Rc::clone(&alternatives));
        Ok(alternatives)
    }

    /// The values of `types` that every `enum` among `nodes` lists. None if there is no `enum`.
    pub fn listed(&self, nodes: &[NodeId], types: Types) -> Result<Option<Vec<&Literal>>> {
        let lists = || nodes.iter().filter_map(|&id| self.nodes[id].literals.as_ref());
        let Some(shortest) = lists().min_by_key(|list| list.len()) else { return Ok(None) };
        self.fuel.spend(shortest.len() * nodes.len())?;
        let is_common = |literal: &&Literal| {
            literal.json_type().meets(types) && lists().all(|list| list.contains(*literal))
        };
        Ok(Some(shortest.iter().filter(is_common).collect()))
    }

    /// What the property `name` of an object must fit.
    pub fn property(&mut self, nodes: &[NodeId], name: &str) -> Result<Vec<NodeId>> {
        self.fuel.spend(nodes.len() * (1 + name.len() / 32))?;
        let mut schemas = Vec::new();
        for rules in self.nodes.objects(nodes) {
            let before = schemas.len();
            schemas.extend(rules.properties.get(name));
            for &(pattern, schema) in &rules.pattern_properties {
                if self.regexes.matches(pattern, name)? {
                    schemas.push(schema);
                }
            }
            if schemas.len() == before {
                schemas.extend(rules.additional_properties);
            }
        }
        Ok(schemas)
    }
}

struct Merger<'a> {
    nodes: &'a Nodes,
    fuel: &'a Fuel<'a>,
    /// The nodes whose parts are being merged.
    open: HashSet<NodeId>,
}

impl Merger<'_> {
    /// The ways to fit one of `alternatives` and also the node `id`.
    fn narrow(&mut self, alternatives: Vec<Alternative>, id: NodeId) -> Result<Vec<Alternative>> {
        self.fuel.spend(1 + alternatives.len())?;
        // A schema such as `{"$ref": "#"}` comes back to itself without describing any value.
        if alternatives.is_empty() || !self.open.insert(id) {
            return Ok(Vec::new());
        }
        let node = &self.nodes[id];
        let (mut done, mut narrowed): (Vec<_>, Vec<_>) =
            alternatives.into_iter().partition(|alternative| alternative.visited.contains(&id));
        for alternative in &mut narrowed {
            alternative.visited.insert(id);
            alternative.types = alternative.types & node.types;
        }
        narrowed.retain(|alternative| alternative.types != Types::NONE);
        for part in &node.parts {
            match part {
                Part::Own if !node.has_rules_for(Types::ALL) => {}
                Part::Own => narrowed.iter_mut().for_each(|alternative| alternative.nodes.push(id)),
                Part::Also(other) => narrowed = self.narrow(narrowed, *other)?,
                Part::AnyOf(branches) => narrowed = self.branch(&narrowed, branches, None)?,
                Part::OneOf(branches) => narrowed = self.branch(&narrowed, branches, Some(id))?,
            }
        }
        self.open.remove(&id);
        done.append(&mut narrowed);
        Ok(done)
    }

    fn branch(
        &mut self,
        alternatives: &[Alternative],
        branches: &Arc<[NodeId]>,
        one_of_owner: Option<NodeId>,
    ) -> Result<Vec<Alternative>> {
        let size: usize = alternatives.iter().map(|it| 8 + it.visited.len() / 2).sum();
        let mut all = Vec::new();
        for (chosen, &branch) in branches.iter().enumerate() {
            self.fuel.spend(size)?;
            let mut copies = alternatives.to_vec();
            if let Some(owner) = one_of_owner {
                let choice = OneOfChoice { owner, branches: Arc::clone(branches), chosen };
                copies.iter_mut().for_each(|copy| copy.choices.push(choice.clone()));
            }
            all.append(&mut self.narrow(copies, branch)?);
        }
        Ok(all)
    }
}
