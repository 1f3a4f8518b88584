{{- define "inferrum.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "inferrum.image" -}}
{{- /* A values file gives a tag of digits as a float. */ -}}
{{ .Values.image.repository }}:{{ ternary (int64 .Values.image.tag) .Values.image.tag (kindIs "float64" .Values.image.tag) }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "inferrum.runtimeImage" -}}
{{ .Values.runtime.image | default (include "inferrum.image" .) }}
{{- end }}

{{- /* A digest after the operator's tag is not the CUDA image's. */}}
{{- define "inferrum.cudaImage" -}}
{{ .Values.runtime.cudaImage | default (print (include "inferrum.image" . | splitList "@" | first) "-cuda") }}
{{- end }}

{{- define "inferrum.selectorLabels" -}}
app.kubernetes.io/name: inferrum-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "inferrum.labels" -}}
{{ include "inferrum.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- /* A role and its binding to the operator. Takes the root, a name, a namespace or "", and rules. */}}
{{- define "inferrum.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "inferrum.labels" .root | nindent 4 }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "inferrum.labels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "inferrum.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
