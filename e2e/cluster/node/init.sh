#!/usr/bin/env bash
# The node's first process, started by up.sh in new namespaces. When it dies, the kernel ends
# every other process of the cluster and drops its mounts and network.
set -euo pipefail
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/../common.sh"

NODE_IP=10.200.0.1
NODE_IP6=fd00:200::1
SERVICE_CIDR=10.96.0.0/16
SERVICE_CIDR6=fd00:96::/112

read -r _ host_uid _ </proc/self/uid_map
[[ $$ == 1 && $host_uid == "$NODE_ROOT_UID" ]] || die "not in the cluster's namespaces: use up.sh"

mount_file_systems() {
  mount -t sysfs -o ro,nosuid,nodev,noexec sysfs /sys
  # The kubelet insists on seeing cgroups, though it is told not to use them.
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in cpu cpuacct cpuset memory devices freezer blkio pids; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    mount -o remount,bind,ro "/sys/fs/cgroup/$controller"
  done
  mount -t tmpfs tmpfs /run
  mkdir -p "$NODE_DIR"/{tools,state}
  mount --bind "$TOOLS" "$NODE_DIR/tools"
  mount --bind "$STATE" "$NODE_DIR/state"
  mount --bind "$NODE_DIR/state/var-lib" /var/lib
  mount --bind "$NODE_DIR/state/var-log" /var/log
  mount --bind "$NODE_DIR/state/config/resolv.conf" /etc/resolv.conf
  mount --bind "$NODE_DIR/state/config/hosts" /etc/hosts
  mount --bind /dev/null /dev/kmsg
  mount --make-rshared /
}

# There is no default route and no link to the host: nothing leaves the cluster.
create_network() {
  hostname node1
  ip link set lo up
  ip link add node0 type bridge
  ip address add "$NODE_IP/32" dev node0
  ip link set node0 up
  ip route add "$SERVICE_CIDR" dev node0 src "$NODE_IP"
  ip address add "$NODE_IP6/128" dev node0 nodad
  ip route add "$SERVICE_CIDR6" dev node0
  sysctl -qw net.ipv6.conf.all.forwarding=1 net.bridge.bridge-nf-call-ip6tables=1 \
    net.ipv6.conf.default.accept_dad=0
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
}

create_credentials() {
  for certificate in ca apiserver apiserver-kubelet-client front-proxy-ca front-proxy-client sa; do
    kubeadm init phase certs "$certificate" --config kubeadm.yaml
  done
  kubeadm init phase kubeconfig all --config kubeadm.yaml --kubeconfig-dir "$PWD"
}

start() {
  "$@" >"$NODE_DIR/state/log/$1.log" 2>&1 &
}

# For a program that a test kills.
keep_running() {
  while true; do
    "$@" || sleep 1
  done >"$NODE_DIR/state/log/$1.log" 2>&1 &
}

start_control_plane() {
  start etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # OwnerReferencesPermissionEnforcement is on, as on OpenShift, so the chart's RBAC must suit it.
  keep_running kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --advertise-address "$NODE_IP" --service-cluster-ip-range "$SERVICE_CIDR,$SERVICE_CIDR6" \
    --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --audit-policy-file audit-policy.yaml --audit-log-path "$NODE_DIR/state/log/audit.jsonl" \
    --client-ca-file pki/ca.crt \
    --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
    --kubelet-client-certificate pki/apiserver-kubelet-client.crt \
    --kubelet-client-key pki/apiserver-kubelet-client.key \
    --kubelet-preferred-address-types InternalIP \
    --requestheader-client-ca-file pki/front-proxy-ca.crt \
    --requestheader-allowed-names front-proxy-client \
    --requestheader-username-headers X-Remote-User \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key
  wait_for 90 "the API server" kubectl get --raw /readyz
  kubectl create clusterrolebinding apiserver-to-kubelet \
    --clusterrole system:kubelet-api-admin --user kube-apiserver-kubelet-client
  start kube-controller-manager --kubeconfig controller-manager.conf --leader-elect=false \
    --secure-port 0 --use-service-account-credentials --root-ca-file pki/ca.crt \
    --service-account-private-key-file pki/sa.key --flex-volume-plugin-dir /run/flex
  start kube-scheduler --kubeconfig scheduler.conf --leader-elect=false --secure-port 0
}

start_node() {
  start containerd --config containerd.toml
  wait_for 30 containerd ctr version
  ctr --namespace k8s.io images import "$NODE_DIR/tools/pause.tar"
  start kubelet --config kubelet.yaml --kubeconfig kubelet.conf --node-ip "$NODE_IP,$NODE_IP6" \
    --max-open-files "$(ulimit -Hn)" --volume-plugin-dir /run/flex
  wait_for 60 "the node to register" kubectl get node node1
  start kube-proxy --config kube-proxy.yaml
  start coredns -conf Corefile
}

mount_file_systems
create_network
cd "$NODE_DIR/state/config"
export KUBECONFIG=$PWD/super-admin.conf
create_credentials
start_control_plane
[[ -n $CONTROL_PLANE_ONLY ]] || start_node
wait
