//! The demand that a reply be JSON.

use serde_json::{Map, Value};

pub struct ResponseFormat {
    pub schema: Map<String, Value>,
    /// Harmony shows the model a schema that has a name.
    pub name: Option<String>,
    pub description: Option<String>,
}

impl ResponseFormat {
    pub fn any_object() -> Self {
        let schema = Map::from_iter([("type".to_owned(), "object".into())]);
        Self { schema, name: None, description: None }
    }
}
