#!/usr/bin/env python3
"""The operator's memory and speed. operator.sh runs it, in a throwaway cluster's network."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

Json = dict[str, Any]

API = "http://127.0.0.1:8001"
OPERATOR_METRICS = "http://127.0.0.1:8081/metrics"
INNODE = Path(__file__).parent.parent / "cluster/innode"
SERVICES = "apis/serving.inferrum.dev/v1alpha1"
MONITORING = "apis/monitoring.coreos.com/v1"
SPEC = {"model": {"uri": "hf://org/name"}}
POD = {"containers": [{"name": "a", "image": "a:1"}]}
SELECTOR = {"matchLabels": {"app": "other"}}
TEMPLATE = {"metadata": {"labels": {"app": "other"}}, "spec": POD}
# The kinds that the operator watches are the only ones that could make it grow.
UNRELATED: list[tuple[str, str, str, Json]] = [
    ("api/v1", "Pod", "pods", POD),
    ("api/v1", "Service", "services", {"clusterIP": "None"}),
    ("apis/apps/v1", "Deployment", "deployments", {"selector": SELECTOR, "template": TEMPLATE}),
    ("apis/policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", {"minAvailable": 1}),
    (MONITORING, "ServiceMonitor", "servicemonitors", {"selector": SELECTOR, "endpoints": []}),
]


def create(group: str, kind: str, plural: str, spec: Json, namespace: str, name: str) -> None:
    body = {"apiVersion": group.partition("/")[2], "kind": kind, "metadata": {"name": name}}
    url = f"{API}/{group}/namespaces/{namespace}/{plural}"
    data = json.dumps(body | {"spec": spec}).encode()
    urlopen(Request(url, data, {"Content-Type": "application/json"})).close()


def create_many(group: str, kind: str, plural: str, spec: Json, namespace: str, count: int) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda n: create(group, kind, plural, spec, namespace, f"s{n}"), range(count))
        )


def kubectl(*arguments: str) -> None:
    subprocess.run(["kubectl", *arguments], check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running(*command: str) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


@contextmanager
def controller_manager_paused() -> Iterator[None]:
    """It takes minutes over 1,000 Deployments, on the cores that the operator is timed on."""
    find: list[str | Path] = [INNODE, "pgrep", "--full", "^kube-controller-manager"]
    pid = subprocess.check_output(find, text=True).strip()
    subprocess.run([INNODE, "kill", "-s", "STOP", pid], check=True)
    try:
        yield
    finally:
        subprocess.run([INNODE, "kill", "-s", "CONT", pid], check=True)


@contextmanager
def watching(group: str, plural: str, namespace: str) -> Iterator[Iterator[Json]]:
    url = f"{API}/{group}/namespaces/{namespace}/{plural}?watch=1&resourceVersion=0"
    with urlopen(url, timeout=600) as events:
        yield (json.loads(line)["object"] for line in events)


def await_reason(namespace: str, count: int, reasons: set[str]) -> None:
    done = set()
    while True:
        with watching(SERVICES, "inferenceservices", namespace) as services:
            for service in services:
                if any(it["reason"] in reasons for it in service["status"].get("conditions", [])):
                    done.add(service["metadata"]["name"])
                if len(done) == count:
                    return


def mebibytes(pid: int, field: str = "VmRSS") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def passes_so_far() -> int:
    with urlopen(OPERATOR_METRICS) as metrics:
        return int(metrics.read().partition(b"\ninferrum_operator_reconciles_total ")[2].split()[0])


def passes_after_api_server_restart() -> int:
    before = passes_so_far()
    find: list[str | Path] = [INNODE, "pgrep", "--exact", "kube-apiserver"]
    pid = subprocess.check_output(find, text=True).strip()
    subprocess.run([INNODE, "kill", "-s", "KILL", pid], check=True)
    # Long enough for it to start, and for every watch's back-off.
    time.sleep(60)
    kubectl("get", "--raw", "/readyz")
    return passes_so_far() - before


def milliseconds_to_deployment(namespace: str) -> float:
    times = []
    with watching("apis/apps/v1", "deployments", namespace) as deployments:
        for name in (f"s{n}" for n in range(41)):
            started = time.perf_counter()
            create(SERVICES, "InferenceService", "inferenceservices", SPEC, namespace, name)
            next(it for it in deployments if it["metadata"]["name"] == name)
            times.append(time.perf_counter() - started)
            time.sleep(0.5)
    return statistics.median(times) * 1000


def seconds_to_reconcile(operator: str, count: int) -> float:
    namespace = f"n{count}"
    create_many(SERVICES, "InferenceService", "inferenceservices", SPEC, namespace, count)
    started = time.perf_counter()
    with running(operator, f"--watch-namespaces={namespace}"):
        await_reason(namespace, count, {"Progressing"})
        return time.perf_counter() - started


def measure(operator: str) -> list[tuple[str, float, float | None]]:
    for namespace in ["latency", "n100", "n1000", "unrelated"]:
        kubectl("create", "namespace", namespace)
    with running(operator) as pid:
        time.sleep(15)
        idle = mebibytes(pid)
        latency = milliseconds_to_deployment("latency")
    with controller_manager_paused():
        few, many = (seconds_to_reconcile(operator, count) for count in (100, 1000))
        for namespace in ["latency", "n100"]:
            kubectl("delete", "--raw", f"/{SERVICES}/namespaces/{namespace}/inferenceservices")
    with running(operator) as pid:
        await_reason("n1000", 1000, {"Unschedulable"})
        time.sleep(15)
        # A scrape holds several series for each service.
        passes_so_far()
        loaded = mebibytes(pid)
        with controller_manager_paused():
            for group, kind, plural, spec in UNRELATED:
                create_many(group, kind, plural, spec, "unrelated", 1000)
            time.sleep(15)
            growth = mebibytes(pid) - loaded
            passes = passes_after_api_server_restart()
            peak = mebibytes(pid, "VmHWM")
    return [
        ("Resident when idle, MiB", idle, 20),
        ("Resident with 1,000 services and their pods, MiB", loaded, 64),
        ("Peak, MiB", peak, 64),
        ("Passes over those services after the API server is killed", passes, 1000),
        ("Growth with 5,000 unrelated objects, MiB", growth, 1),
        ("From apply to Deployment, median, ms", latency, 100),
        ("First pass over 100 services, s", few, None),
        ("First pass over 1,000 services, s", many, None),
        ("The second over the first", many / few, 12),
    ]


def main() -> None:
    with running("kubectl", "proxy", "--port=8001"):
        time.sleep(2)
        rows = measure(sys.argv[1])
    print("| Operator | Measured | At most |\n|---|--:|--:|")
    for name, value, limit in rows:
        print(f"| {name} | {value:.1f} | {limit or ''} |")
    if missed := [name for name, value, limit in rows if limit and value > limit]:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
