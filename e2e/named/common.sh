# How the demo and the portable tests work on a cluster that the user names. Sourced, not run.
#
# They reach it through its API server alone. Whatever they create is in a namespace of their own or
# carries their label, and is deleted at exit. They change nothing that was there before.
# shellcheck shell=bash

# shellcheck source=e2e/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

CRD=inferenceservices.serving.inferrum.dev

require_commands() {
  local command
  for command; do
    command -v "$command" >/dev/null || die "$command is needed, and is not on PATH"
  done
}

require_context_and_image() {
  [[ -n ${KUBE_CONTEXT:-} ]] || die "KUBE_CONTEXT must name a context of your kubeconfig"
  [[ ${IMAGE:-} =~ ^[^[:space:],]+:[^[:space:],/:]+$ ]] ||
    die "IMAGE must name Inferrum's image as REPOSITORY:TAG, which $KUBE_CONTEXT has or can pull.
docs/cluster.md says how to get it there, for kind, k3d and a registry."
  [[ -z ${CHART_VALUES:-} || -f $CHART_VALUES ]] || die "CHART_VALUES is not a file: $CHART_VALUES"
}

# Prints each Inferrum operator of the cluster, with its settings.
operators() {
  kubectl get deployments --all-namespaces --selector app.kubernetes.io/name=inferrum-operator \
    --output 'jsonpath={range .items[*]}{.metadata.namespace}/{.metadata.name} {..args} {..env[*].name}{"\n"}{end}'
}

refuse_a_cluster_wide_operator() {
  local found name settings
  found=$(operators)
  while read -r name settings; do
    [[ -z $name || ${settings,,} == *watch[-_]namespaces* ]] ||
      die "The operator $name serves every namespace of $KUBE_CONTEXT, and a second one would fight it.
Nothing was changed. To try that installation, apply examples/chat.yaml."
  done <<<"$found"
}

# enter_cluster PURPOSE: sets $run, which names the Helm release and the first namespace. From here
# on, every command has a kubeconfig that holds the named context and no other.
enter_cluster() {
  require_context_and_image
  require_commands kubectl curl python3
  fetch_helm

  run=inferrum-$1-$(printf %04x%04x "$RANDOM" "$RANDOM")
  label=app.kubernetes.io/instance=$run
  work=$(mktemp -d)
  on_exit remove_work_folder
  kubectl config view --minify --flatten --context "$KUBE_CONTEXT" >"$work/kubeconfig"
  export KUBECONFIG=$work/kubeconfig
  # Each of these would outrank the kubeconfig.
  unset "${!HELM_KUBE@}" KUBERNETES_MASTER

  step "Using the context $KUBE_CONTEXT, in namespaces that start with $run"
  with_progress "waiting for the API server" kubectl get --raw /version --request-timeout 30s >/dev/null
  refuse_a_cluster_wide_operator
  on_exit leave_cluster
}

remove_work_folder() {
  stop_jobs
  rm -rf "$work"
}

# Deleting a CRD deletes its objects, so one stays if anyone else has begun to use it.
delete_own_crds() {
  local crds crd users
  crds=$(kubectl get crds --selector "$label" --output 'jsonpath={.items[*].metadata.name}') || return
  for crd in $crds; do
    users=$(kubectl get "$crd" --all-namespaces --output name && operators) || return
    if [[ -n $users ]]; then
      echo "The CRD $crd stays, since others now use it."
      [[ $crd == "$CRD" || -n ${MONITORING_CRDS:-} ]] ||
        echo "  It is a stand-in. Delete it before you install prometheus-operator, or Helm will keep it."
    else
      kubectl delete "crd/$crd" --timeout 2m || return
    fi
  done
}

# This only saves time. Kubernetes would look at a namespace with pods again after half of their
# grace period, which is minutes for a model's pod.
stop_own_pods() {
  local namespaces namespace kind
  namespaces=$(kubectl get namespaces --selector "$label" --output 'jsonpath={.items[*].metadata.name}')
  for namespace in $namespaces; do
    for kind in "$CRD" deployments; do
      kubectl delete "$kind" --all --namespace "$namespace" --wait=false
    done
  done
  for namespace in $namespaces; do
    kubectl wait --for=delete pods --all --namespace "$namespace" --timeout 1m
  done
} &>/dev/null

delete_own_objects() {
  stop_own_pods
  kubectl delete clusterrolebindings,clusterroles,namespaces --selector "$label" --timeout 5m \
    >/dev/null && delete_own_crds
}

leave_cluster() {
  set +e
  stop_jobs
  step "Deleting everything labelled $label"
  # Through a file: the terminal may be gone, and kubectl would die of writing to it.
  if ! with_progress "cleaning up" delete_own_objects >"$work/clean-up.log"; then
    echo "Some objects may be left. To see them:
  kubectl --context $KUBE_CONTEXT get namespaces,clusterroles,clusterrolebindings,crds --selector $label" >&2
    ((exit_status != 0)) || exit_status=1
  fi
  cat "$work/clean-up.log"
  rm -rf "$work"
  exit "$exit_status"
}

# Creates the objects on standard input, with the label that has them deleted at exit.
create_labelled() {
  kubectl label --local --filename - "$label" --output json | kubectl create --filename - >/dev/null
}

# Another operator would at once make objects of a new kind, so a stand-in could never be deleted.
refuse_stand_ins_beside_an_operator() {
  local found kinds kind
  found=$(operators)
  [[ -n $found ]] || return 0
  kinds=$(kubectl get crds --output \
    "jsonpath={.items[?(@.spec.group=='monitoring.coreos.com')].spec.names.kind}")
  for kind; do
    [[ " $kinds " == *" $kind "* ]] ||
      die "$KUBE_CONTEXT lacks the $kind CRD, and the operator ${found%% *} would take up a stand-in.
Install prometheus-operator's CRDs first."
  done
}

# create_missing_crds MONITORING_KIND...: one that the cluster has is used as it is.
create_missing_crds() {
  local existing
  refuse_stand_ins_beside_an_operator "$@"
  existing=$(kubectl get "crd/$CRD" --ignore-not-found --output name)
  if [[ -z $existing ]]; then
    create_labelled <crds/inferenceservices.yaml
  else
    echo "Using the cluster's own InferenceService CRD."
  fi
  kubectl wait --for=condition=Established "crd/$CRD" >/dev/null
  CRD_LABEL=$label e2e/cluster/monitoring-crds.sh "$@"
}

NO_IMAGE='ImagePullBackOff|ErrImageNeverPull|InvalidImageName'

# Prints how a Deployment's pod is doing. Succeeds once it is ready, lacks its image or crashes.
pod_is_ready_or_broken() {
  local state unscheduled="{..conditions[?(@.type=='PodScheduled')].message}"
  state=$(kubectl get pods --namespace "$run" --selector "app.kubernetes.io/name=$1" --output \
    "jsonpath={..status.phase} ready={..ready} {..waiting.reason} {..waiting.message}$unscheduled")
  echo "$state"
  [[ $state =~ ready=true|$NO_IMAGE|CrashLoopBackOff ]]
}

# The clean-up deletes the pod, so this is the only chance to see why it ended.
show_crash() {
  local pods=(--namespace "$run" --selector "app.kubernetes.io/name=$1")
  kubectl logs "${pods[@]}" --tail 20 || true
  kubectl get pods "${pods[@]}" --output 'jsonpath={..lastState.terminated.message}{"\n"}'
} >&2

# await_pod NAME VARIABLE: the variable is the one that names the pod's image.
await_pod() {
  local state
  wait_for 600 "the $1 pod" pod_is_ready_or_broken "$1"
  state=$(pod_is_ready_or_broken "$1") || true
  [[ $state != *ready=true* ]] || return 0
  [[ ! $state =~ $NO_IMAGE|ErrImagePull ]] ||
    die "$KUBE_CONTEXT neither has nor can pull $2=${!2}: ${state#*ready=false }"
  show_crash "$1"
  die "The $1 pod keeps crashing, with $2=${!2}."
}

# install_operator NAMESPACES [HELM_ARGUMENT...]: it serves only those, given with commas between.
install_operator() {
  step "Installing the chart, with $IMAGE"
  with_progress installing scripts/tool.sh helm install "$run" charts/inferrum --namespace "$run" \
    ${CHART_VALUES:+--values "$CHART_VALUES"} \
    --set-string "image.repository=${IMAGE%:*},image.tag=${IMAGE##*:}" \
    --set "watchNamespaces={$1},installCRD=false,aggregateRoles=false,dashboard.enabled=false" \
    --set prometheus.adoptLabels=false "${@:2}" >/dev/null
  await_pod inferrum-operator IMAGE
}
