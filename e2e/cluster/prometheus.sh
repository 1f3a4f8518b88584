#!/usr/bin/env bash
# Becomes a Prometheus that scrapes what one live ServiceMonitor asks for, and with
# WITH_OPERATOR set, the operator's too. Run under innet.
#
#   prometheus.sh NAMESPACE SERVICEMONITOR HOST:PORT [FLAG...]
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/common.sh"

(($# >= 3)) || die "usage: $0 NAMESPACE SERVICEMONITOR HOST:PORT [FLAG...]"
work=$(mktemp -d "$STATE/prometheus.XXXXXX")
monitors=$(kubectl get servicemonitor --namespace "$1" "$2" --output json)
if [[ -n ${WITH_OPERATOR:-} ]]; then
  monitors+=,$(kubectl get servicemonitor --namespace inferrum-system inferrum-operator --output json)
fi
echo "{\"items\": [$monitors]}" |
  "$CLUSTER_SCRIPTS/scrape_config.py" "$KUBECONFIG" >"$work/config.json"
exec prometheus --config.file "$work/config.json" --storage.tsdb.path "$work/data" \
  --web.listen-address "$3" "${@:4}" >"$STATE/log/prometheus-$1-$2.log" 2>&1
