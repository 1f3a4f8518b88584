use std::net::TcpListener;

use serde_json::{Value, json};

use super::{Background, Certificate, NODE_IP, curl};

/// A real Prometheus, configured from a live ServiceMonitor.
pub struct Prometheus {
    /// What curl needs to query it.
    query: Vec<String>,
    _process: Background,
}

impl Prometheus {
    pub fn start(namespace: &str, monitor: &str) -> Self {
        Self::start_with("WITH_OPERATOR=", namespace, monitor)
    }

    /// It scrapes the operator too.
    pub fn start_with_operator(namespace: &str, monitor: &str) -> Self {
        Self::start_with("WITH_OPERATOR=1", namespace, monitor)
    }

    fn start_with(variable: &str, namespace: &str, monitor: &str) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        Self::launch(
            variable,
            &[namespace, monitor, &address],
            vec![format!("http://{address}/api/v1/query")],
        )
    }

    /// Where [`Self::start_for_pods`] listens.
    pub fn url_for_pods() -> String {
        format!("https://{NODE_IP}:9090")
    }

    pub fn start_for_pods(namespace: &str, monitor: &str, certificate: &Certificate) -> Self {
        let [config, ca, cert_file, key_file] =
            ["web.json", "ca.crt", "tls.crt", "tls.key"].map(|file| certificate.path(file));
        let tls = json!({"tls_server_config": {"cert_file": cert_file, "key_file": key_file}});
        std::fs::write(&config, tls.to_string()).unwrap();
        let query =
            vec!["--cacert".to_owned(), ca, format!("{}/api/v1/query", Self::url_for_pods())];
        Self::launch(
            "WITH_OPERATOR=",
            &[namespace, monitor, &format!("{NODE_IP}:9090"), "--web.config.file", &config],
            query,
        )
    }

    fn launch(variable: &str, arguments: &[&str], query: Vec<String>) -> Self {
        let command = [&[variable, "e2e/cluster/prometheus.sh"], arguments].concat();
        Self {
            query,
            _process: Background::start(&format!("{}-prometheus", arguments[0]), &command),
        }
    }

    pub fn values(&self, query: &str) -> Result<Vec<f64>, String> {
        let query = format!("query={query}");
        let arguments =
            ["--data-urlencode", &query].into_iter().chain(self.query.iter().map(String::as_str));
        let answer: Value = serde_json::from_str(&curl(&arguments.collect::<Vec<_>>())?).unwrap();
        let samples = answer["data"]["result"].as_array().unwrap().iter();
        Ok(samples.map(|sample| sample["value"][1].as_str().unwrap().parse().unwrap()).collect())
    }

    /// The value of a query's only sample.
    pub fn value(&self, query: &str) -> Result<f64, String> {
        match self.values(query)?.as_slice() {
            [value] => Ok(*value),
            values => Err(format!("{} samples for {query}", values.len())),
        }
    }
}
