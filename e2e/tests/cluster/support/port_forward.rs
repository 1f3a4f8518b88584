use std::io::{BufRead, BufReader};

use super::{Background, Namespace};

/// A way to a pod's port through the API server, until this is dropped.
pub struct PortForward {
    pub url: String,
    _kubectl: Background,
}

impl PortForward {
    pub fn to(ns: &Namespace, pod: &str) -> Self {
        let (kubectl, output) =
            Background::piped(&["kubectl", "port-forward", "--namespace", ns.name, pod, ":8000"]);
        let mut lines = BufReader::new(output).lines();
        let announcement = lines.next().expect("kubectl forwards no port").unwrap();
        // It prints a line for each connection, and would die if nobody read them.
        std::thread::spawn(move || lines.count());
        let address = announcement.strip_prefix("Forwarding from ").unwrap().split(' ').next();
        Self { url: format!("http://{}", address.unwrap()), _kubectl: kubectl }
    }
}
