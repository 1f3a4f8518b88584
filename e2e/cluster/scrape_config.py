#!/usr/bin/env python3
"""Turns a ServiceMonitor, or a list of them, on standard input into a Prometheus configuration.

It does prometheus-operator's job for the fields that Inferrum uses, and refuses any other
field, so that a monitor is never taken to work because a part of it was ignored.
"""

import argparse
import json
import re
import sys
from typing import Any

Json = dict[str, Any]

META = "__meta_kubernetes_"
DEFAULT_INTERVAL = "1s"
LIMITS = {
    "labelLimit": "label_limit",
    "labelNameLengthLimit": "label_name_length_limit",
    "labelValueLengthLimit": "label_value_length_limit",
    "sampleLimit": "sample_limit",
}
RELABELING_FIELDS = {
    "action": "action",
    "regex": "regex",
    "replacement": "replacement",
    "sourceLabels": "source_labels",
    "targetLabel": "target_label",
}


def require_only(fields: Json, known: set[str]) -> None:
    if unknown := fields.keys() - known:
        sys.exit(f"cannot translate these ServiceMonitor fields: {', '.join(sorted(unknown))}")


def keep(label: str, value: str) -> Json:
    name = META + re.sub(r"\W", "_", label)
    return {"action": "keep", "source_labels": [name], "regex": re.escape(value)}


def copy(label: str, target: str) -> Json:
    return {"source_labels": [META + label], "target_label": target}


def relabeling(rule: Json) -> Json:
    require_only(rule, set(RELABELING_FIELDS))
    return {RELABELING_FIELDS[field]: value for field, value in rule.items()}


def scrape_job(monitor: Json, index: int, kubeconfig: str | None) -> Json:
    namespace, name = monitor["metadata"]["namespace"], monitor["metadata"]["name"]
    selector, endpoint = monitor["spec"]["selector"], monitor["spec"]["endpoints"][index]
    require_only(selector, {"matchLabels"})
    require_only(
        endpoint, {"port", "path", "interval", "honorLabels", "relabelings", "metricRelabelings"}
    )
    discovery = {"role": "endpoints", "namespaces": {"names": [namespace]}}
    if kubeconfig:
        discovery["kubeconfig_file"] = kubeconfig
    return {
        "job_name": f"serviceMonitor/{namespace}/{name}/{index}",
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint.get("interval", DEFAULT_INTERVAL),
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        **{
            name: monitor["spec"][field]
            for field, name in LIMITS.items()
            if field in monitor["spec"]
        },
        "metric_relabel_configs": list(map(relabeling, endpoint.get("metricRelabelings", []))),
        "relabel_configs": [
            *(keep(f"service_label_{k}", v) for k, v in selector["matchLabels"].items()),
            keep("endpoint_port_name", endpoint["port"]),
            copy("namespace", "namespace"),
            copy("service_name", "service"),
            copy("service_name", "job"),
            copy("pod_name", "pod"),
            *map(relabeling, endpoint.get("relabelings", [])),
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kubeconfig", nargs="?", help="for a Prometheus outside the cluster")
    kubeconfig = parser.parse_args().kubeconfig
    document = json.load(sys.stdin)
    jobs = []
    for monitor in document.get("items", [document]):
        require_only(monitor["spec"], {"selector", "endpoints", *LIMITS})
        endpoints = range(len(monitor["spec"]["endpoints"]))
        jobs += [scrape_job(monitor, index, kubeconfig) for index in endpoints]
    json.dump({"scrape_configs": jobs}, sys.stdout, indent=2)


if __name__ == "__main__":
    main()
