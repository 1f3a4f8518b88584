//! The services that are due for a pass.

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::ResourceExt;
use kube::runtime::reflector::{ObjectRef, Store};

use crate::watched::Watched;

/// The controller takes from it at once, and merges what it gets for one service.
pub type Requests = UnboundedReceiver<ObjectRef<Watched>>;

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceName {
    pub namespace: String,
    pub name: String,
}

impl ServiceName {
    /// The service `name` in the namespace of `object`.
    pub fn beside(object: &impl ResourceExt, name: &str) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: name.to_owned() }
    }

    pub fn reference(&self) -> ObjectRef<Watched> {
        ObjectRef::new(&self.name).within(&self.namespace)
    }
}

pub struct Queue {
    services: Store<Watched>,
    sender: UnboundedSender<ObjectRef<Watched>>,
}

impl Queue {
    pub fn new(services: Store<Watched>) -> (Self, Requests) {
        let (sender, requests) = unbounded();
        (Self { services, sender }, requests)
    }

    pub fn add(&self, service: &ServiceName) {
        _ = self.sender.unbounded_send(service.reference());
    }

    pub fn add_namespace(&self, namespace: &str) {
        let is_inside =
            |service: &Watched| service.metadata.namespace.as_deref() == Some(namespace);
        for service in self.services.state_filter(is_inside) {
            _ = self.sender.unbounded_send(ObjectRef::from_obj(&service));
        }
    }

    pub fn add_all(&self) {
        for service in self.services.state() {
            _ = self.sender.unbounded_send(ObjectRef::from_obj(&service));
        }
    }
}
