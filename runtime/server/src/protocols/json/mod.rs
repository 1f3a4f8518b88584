//! From the bytes of a body to serde types, with errors that name the field's path.

mod body;
mod deserializer;
mod syntax;
mod types;

pub use self::body::{Body, ModelField, read_nested};
pub(crate) use self::types::{
    Alternative, Container, Described, Opaque, StringOr, bounded, read_bounded,
};
