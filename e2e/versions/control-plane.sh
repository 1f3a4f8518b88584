# A control plane on loopback, with no node, run by the caller's own user. Sourced, not run.
# shellcheck shell=bash disable=SC2154 # check.sh sets $work

free_ports() {
  python3 -c '
import socket, sys
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]))]
print(*(each.getsockname()[1] for each in sockets))' "$1"
}

# write_kubeconfig FILE TOKEN
write_kubeconfig() {
  cat >"$1" <<YAML
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test, namespace: inferrum-system}}]
clusters: [{name: test, cluster: {server: "$server", certificate-authority: "$work/tls.crt"}}]
users: [{name: test, user: {token: "$2"}}]
YAML
}

is_ready_or_gone() {
  ! kill -0 "$1" || kubectl get --raw /readyz
}

# start_control_plane FEATURE_GATES: keeps its files in $work, and points KUBECONFIG at it.
start_control_plane() {
  local api_port etcd_port peer_port token
  read -r api_port etcd_port peer_port < <(free_ports 3)
  server=https://127.0.0.1:$api_port
  local etcd=http://127.0.0.1:$etcd_port

  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test \
    -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
    -keyout "$work/tls.key" -out "$work/tls.crt" 2>"$work/openssl.log"
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >"$work/tokens.csv"
  export KUBECONFIG=$work/admin.conf KUBECACHEDIR=$work/cache
  write_kubeconfig "$KUBECONFIG" "$token"

  etcd --data-dir "$work/etcd" --unsafe-no-fsync --listen-peer-urls "http://127.0.0.1:$peer_port" \
    --listen-client-urls "$etcd" --advertise-client-urls "$etcd" &>"$work/etcd.log" &
  kube-apiserver --etcd-servers "$etcd" --feature-gates "$1" \
    --bind-address 127.0.0.1 --secure-port "$api_port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
    --service-cluster-ip-range 10.96.0.0/16 \
    --tls-cert-file "$work/tls.crt" --tls-private-key-file "$work/tls.key" \
    --token-auth-file "$work/tokens.csv" --authorization-mode RBAC \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement \
    --audit-policy-file e2e/cluster/config/audit-policy.yaml --audit-log-path "$work/audit.jsonl" \
    --service-account-issuer "$server" --service-account-key-file "$work/tls.crt" \
    --service-account-signing-key-file "$work/tls.key" &>"$work/kube-apiserver.log" &
  local api_server=$!
  wait_for 120 "the API server" is_ready_or_gone "$api_server"
  kill -0 "$api_server" 2>/dev/null || die "the API server did not start"
  # With these, each pod template becomes a pod, which the API server must admit.
  kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --controllers deployment,replicaset,serviceaccount --feature-gates "$1" \
    &>"$work/kube-controller-manager.log" &
}
