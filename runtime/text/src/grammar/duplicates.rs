//! Follows a JSON text to tell which tokens would repeat an item under `uniqueItems`, or a key in
//! an object that has yet to reach its `minProperties`. No context-free grammar can forbid these.
//!
//! It does not know which branch of a union a value takes, so it applies the rules of them all.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::sync::Arc;

use super::schema::{NodeId, Nodes};

/// The schemas of a shape.
pub struct Roots {
    pub nodes: Nodes,
    pub answer: Option<NodeId>,
    /// The argument schemas of strict tools, by name. The check can fail a reply, so other tools
    /// go without it.
    pub arguments: HashMap<String, NodeId>,
}

/// The text is taken to be the start of valid JSON, since it has passed the grammar.
#[derive(Clone)]
pub struct Duplicates {
    root: NodeId,
    /// The arrays and objects that are open, the outermost first.
    open: Vec<Container>,
    scalar: Scalar,
    /// The text of the string or number so far.
    text: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Scalar {
    None,
    String,
    /// In a string, after a backslash.
    Escape,
    Number,
}

#[derive(Clone)]
struct Container {
    schemas: Arc<[NodeId]>,
    position: Position,
    /// Hashes of the keys or items so far. None may repeat while there are fewer than `wanted`.
    distinct: Vec<u64>,
    wanted: usize,
}

#[derive(Clone)]
enum Position {
    Item(usize),
    Key,
    ValueOf(Arc<str>),
}

/// The text has repeated a key or an item, or can no longer avoid it.
pub struct Repeated;

impl Duplicates {
    pub fn new(root: NodeId) -> Self {
        Self { root, open: Vec::new(), scalar: Scalar::None, text: Vec::new() }
    }

    /// Whether the text is inside an array or an object.
    pub fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether there is anything yet that could be repeated.
    pub fn is_at_risk(&self) -> bool {
        self.open.iter().any(|open| (1..open.wanted).contains(&open.distinct.len()))
    }

    pub fn would_repeat(&self, bytes: &[u8], nodes: &Nodes) -> bool {
        let stays_in_string = self.scalar == Scalar::String && !bytes.contains(&b'"');
        !stays_in_string && self.clone().read(bytes, nodes).is_err()
    }

    /// Reads on, up to the end of the outermost container.
    pub fn read(&mut self, bytes: &[u8], nodes: &Nodes) -> Result<(), Repeated> {
        for &byte in bytes {
            self.read_byte(byte, nodes)?;
            if !self.is_open() {
                break;
            }
        }
        Ok(())
    }

    fn read_byte(&mut self, byte: u8, nodes: &Nodes) -> Result<(), Repeated> {
        match (self.scalar, byte) {
            (Scalar::String, b'"') => {
                self.text.push(byte);
                return self.end_scalar();
            }
            (Scalar::String, b'\\') => self.scalar = Scalar::Escape,
            (Scalar::String | Scalar::Escape, _) => self.scalar = Scalar::String,
            (Scalar::Number, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-') => {}
            (Scalar::Number, _) => {
                self.end_scalar()?;
                return self.read_byte(byte, nodes);
            }
            (Scalar::None, b'"') => self.scalar = Scalar::String,
            // No digit can follow a leading zero, so it would be too late to object at its end.
            (Scalar::None, b'0') if self.open.last().is_some_and(|open| open.has_item("0")) => {
                return Err(Repeated);
            }
            (Scalar::None, b'0'..=b'9' | b'-') => self.scalar = Scalar::Number,
            (Scalar::None, _) => {
                self.punctuation(byte, nodes);
                return Ok(());
            }
        }
        self.text.push(byte);
        Ok(())
    }

    fn punctuation(&mut self, byte: u8, nodes: &Nodes) {
        match (byte, self.open.last_mut()) {
            (b'[' | b'{', parent) => {
                let schemas =
                    parent.map_or(vec![self.root], |parent| parent.current_schemas(nodes));
                let schemas = nodes.closure(schemas);
                let new = if byte == b'[' { Container::array } else { Container::object };
                self.open.push(new(schemas, nodes));
            }
            (b']' | b'}', _) => _ = self.open.pop(),
            (b',', Some(Container { position: Position::Item(index), .. })) => *index += 1,
            (b',', Some(object)) => object.position = Position::Key,
            _ => {}
        }
    }

    fn end_scalar(&mut self) -> Result<(), Repeated> {
        self.scalar = Scalar::None;
        let text = mem::take(&mut self.text);
        let Some(container) = self.open.last_mut() else { return Ok(()) };
        // A control character can be escaped in several ways.
        let string = serde_json::from_slice::<String>(&text).ok();
        match (&container.position, string) {
            (Position::Key, Some(key)) => {
                container.position = Position::ValueOf(key.as_str().into());
                container.add(hash(&key))
            }
            (Position::Item(_), Some(string)) => container.add(hash(&format!("\"{string}"))),
            (Position::Item(_), None) => container.add(hash(&String::from_utf8_lossy(&text))),
            (Position::Key | Position::ValueOf(_), _) => Ok(()),
        }
    }
}

impl Container {
    fn array(schemas: Vec<NodeId>, nodes: &Nodes) -> Self {
        let is_set = nodes.arrays(&schemas).any(|rules| rules.has_unique_items);
        let wanted = if is_set { usize::MAX } else { 0 };
        Self { schemas: schemas.into(), position: Position::Item(0), distinct: Vec::new(), wanted }
    }

    fn object(schemas: Vec<NodeId>, nodes: &Nodes) -> Self {
        let wanted = nodes.objects(&schemas).map(|rules| rules.size.min).max().unwrap_or(0);
        Self { schemas: schemas.into(), position: Position::Key, distinct: Vec::new(), wanted }
    }

    /// All that may apply to the value that comes next.
    fn current_schemas(&self, nodes: &Nodes) -> Vec<NodeId> {
        match &self.position {
            Position::Item(index) => {
                nodes.arrays(&self.schemas).filter_map(|rules| rules.item(*index)).collect()
            }
            Position::Key => Vec::new(),
            Position::ValueOf(key) => {
                let mut schemas = Vec::new();
                for rules in nodes.objects(&self.schemas) {
                    schemas.extend(
                        rules.properties.get(&**key).or(rules.additional_properties.as_ref()),
                    );
                    schemas.extend(rules.pattern_properties.iter().map(|&(_, schema)| schema));
                }
                schemas
            }
        }
    }

    fn has_item(&self, text: &str) -> bool {
        matches!(self.position, Position::Item(_)) && self.distinct.contains(&hash(text))
    }

    fn add(&mut self, hash: u64) -> Result<(), Repeated> {
        if self.distinct.len() >= self.wanted {
            return Ok(());
        }
        if self.distinct.contains(&hash) {
            return Err(Repeated);
        }
        self.distinct.push(hash);
        Ok(())
    }
}

fn hash(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}
