//! A grammar can say "any of", but not "exactly one of". The two are the same if no value fits two
//! branches, which this shows by their types, their listed values and their objects' tags.

use std::rc::Rc;

use anyhow::Result;

use super::merge::{Alternative, Schemas};
use super::node::{NodeId, ObjectRules, Strictness, Types};

/// How far down in two objects a tag that tells them apart is looked for.
const MAX_DEPTH: usize = 32;

/// The optional tags that an object must be given, so that no other branch fits it. pydantic and
/// zod make a tag optional if it has a default. Fails if a value may fit another branch even so.
pub fn needed_tags(schemas: &mut Schemas, alternative: &Alternative) -> Result<Vec<String>> {
    let mut tags = Vec::new();
    for choice in &alternative.choices {
        let others = choice.branches.iter().enumerate().filter(|(at, _)| *at != choice.chosen);
        for (_, &branch) in others {
            for rival in schemas.alternatives(&[branch])?.iter() {
                let is_strict = schemas.nodes[choice.owner].strictness == Strictness::Strict;
                if !keep_apart(schemas, alternative, rival, &mut tags)? && is_strict {
                    let problem = "a value may fit several of the alternatives; use anyOf";
                    return Err(schemas.nodes.error(choice.owner, Some("oneOf"), problem));
                }
            }
        }
    }
    Ok(tags)
}

/// Whether no value of `own` fits `rival`, once it has `tags`. It may add a tag.
fn keep_apart(
    schemas: &mut Schemas,
    own: &Alternative,
    rival: &Alternative,
    tags: &mut Vec<String>,
) -> Result<bool> {
    if !are_apart_but_for_objects(schemas, own, rival)? {
        return Ok(false);
    }
    if !(own.types & rival.types).meets(Types::OBJECT) {
        return Ok(true);
    }
    for name in names(schemas, own, required)?.iter().chain(tags.iter()) {
        if differ_in(schemas, own, rival, name, 0)? {
            return Ok(true);
        }
    }
    for name in names(schemas, own, |rules| rules.properties.keys().cloned().collect())? {
        if is_tag(schemas, own, &name)? && differ_in(schemas, own, rival, &name, 0)? {
            tags.push(name);
            return Ok(true);
        }
    }
    are_objects_apart(schemas, own, rival, 0)
}

fn are_apart_but_for_objects(schemas: &Schemas, a: &Alternative, b: &Alternative) -> Result<bool> {
    let shared = a.types & b.types;
    if shared.meets(Types::ARRAY) || !shared.meets(Types::SCALAR) {
        return Ok(!shared.meets(Types::ARRAY));
    }
    let both = [a.nodes.as_slice(), &b.nodes].concat();
    Ok(schemas.listed(&both, shared)?.is_some_and(|values| values.is_empty()))
}

/// An object that fitted both would have each property that either requires.
fn are_objects_apart(
    schemas: &mut Schemas,
    a: &Alternative,
    b: &Alternative,
    depth: usize,
) -> Result<bool> {
    let mut names = [names(schemas, a, required)?, names(schemas, b, required)?].concat();
    names.sort_unstable();
    names.dedup();
    for name in names {
        if differ_in(schemas, a, b, &name, depth)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether no value of the property `name` suits both objects.
fn differ_in(
    schemas: &mut Schemas,
    a: &Alternative,
    b: &Alternative,
    name: &str,
    depth: usize,
) -> Result<bool> {
    let in_a = property(schemas, a, name)?;
    let in_b = property(schemas, b, name)?;
    schemas.fuel.spend(in_a.len() * in_b.len())?;
    for (a, b) in in_a.iter().flat_map(|a| in_b.iter().map(move |b| (a, b))) {
        let are_objects = (a.types & b.types).meets(Types::OBJECT);
        // Where a recursive schema meets itself, looking deeper would find nothing new.
        let may_differ = depth < MAX_DEPTH && a.nodes != b.nodes;
        let is_apart = are_apart_but_for_objects(schemas, a, b)?
            && (!are_objects || may_differ && are_objects_apart(schemas, a, b, depth + 1)?);
        if !is_apart {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A tag is a property that takes only listed values.
fn is_tag(schemas: &mut Schemas, object: &Alternative, name: &str) -> Result<bool> {
    let ways = property(schemas, object, name)?;
    let has_list = |&id: &NodeId| schemas.nodes[id].literals.is_some();
    Ok(!ways.is_empty() && ways.iter().all(|way| way.nodes.iter().any(has_list)))
}

fn property(schemas: &mut Schemas, object: &Alternative, name: &str) -> Result<Rc<[Alternative]>> {
    let property = schemas.property(&object.nodes, name)?;
    schemas.alternatives(&property)
}

fn required(rules: &ObjectRules) -> Vec<String> {
    rules.required.iter().cloned().collect()
}

fn names(
    schemas: &Schemas,
    object: &Alternative,
    select: impl Fn(&ObjectRules) -> Vec<String>,
) -> Result<Vec<String>> {
    let names: Vec<_> = schemas.nodes.objects(&object.nodes).flat_map(select).collect();
    schemas.fuel.spend(names.iter().map(|name| 1 + name.len() / 32).sum())?;
    Ok(names)
}
