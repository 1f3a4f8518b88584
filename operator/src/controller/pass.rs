//! What the steps of one pass over a service share.

use std::collections::BTreeSet;
use std::sync::Arc;

use kube::api::DynamicObject;

use super::apply::{self, Error};
use super::context::Context;
use crate::drift::{Ownership, ownership};
use crate::names::{Labels, Owner};
use crate::pod::Pod;
use crate::render::{Id, Object};

pub struct Pass<'a> {
    pub context: &'a Context,
    pub owner: Owner<'a>,
    /// Those of the InferenceService that its objects get too.
    pub labels: Labels,
    /// Of every role.
    pub pods: Vec<Arc<Pod>>,
    /// The objects that the spec has needed so far.
    pub wanted: BTreeSet<Id>,
}

impl Pass<'_> {
    pub async fn read(&self, id: &Id) -> Result<Option<DynamicObject>, Error> {
        apply::read(&self.context.client, self.owner.namespace, id).await
    }

    pub async fn apply(
        &self,
        object: Object,
        live: Option<DynamicObject>,
    ) -> Result<DynamicObject, Error> {
        apply::apply(&self.context.client, &object.labelled(&self.labels), live).await
    }

    /// Reads and applies.
    pub async fn sync(&self, object: Object) -> Result<DynamicObject, Error> {
        let live = self.read(&object.id).await?;
        self.apply(object, live).await
    }

    pub async fn delete(&self, id: &Id, live: &DynamicObject) -> kube::Result<()> {
        apply::delete(&self.context.client, self.owner.namespace, id, live).await
    }

    pub fn owns(&self, live: &DynamicObject) -> bool {
        ownership(&live.metadata, &self.owner.reference()) == Ownership::Ours
    }
}
