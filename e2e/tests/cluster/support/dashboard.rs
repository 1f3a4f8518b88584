//! The queries of the dashboards that the chart installed.

use serde_json::Value;

use super::operator;

/// Each with its panel's title, for the service `chat` and a time range such as `1h`.
pub fn queries(namespace: &str, range: &str) -> Vec<(String, String)> {
    let files =
        operator::kubectl("get configmaps -l grafana_dashboard=1 -o jsonpath={.items[0].data}");
    let files: Value = serde_json::from_str(&files).unwrap();
    let mut queries = Vec::new();
    for file in files.as_object().unwrap().values() {
        let dashboard: Value = serde_json::from_str(file.as_str().unwrap()).unwrap();
        for panel in dashboard["panels"].as_array().unwrap() {
            for target in panel["targets"].as_array().into_iter().flatten() {
                let query = (target["expr"].as_str().unwrap().replace("$namespace", namespace))
                    .replace("$service", "chat")
                    .replace("$__rate_interval", "5m")
                    .replace("$__range", range);
                queries.push((panel["title"].as_str().unwrap().to_owned(), query));
            }
        }
    }
    queries
}
