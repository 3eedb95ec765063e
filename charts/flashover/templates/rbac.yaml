{{- $name := include "flashover.name" . }}
{{- $global := printf "%s.%s" $name .Release.Namespace }}
{{- $everywhere := eq .Values.scope "cluster" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "flashover.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $everywhere | ternary "ClusterRole" "Role" }}
metadata:
  name: {{ $global }}
  {{- if not $everywhere }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "flashover.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.flashover.dev]
    resources: [modeldeployments]
    verbs: [list, watch]
  - apiGroups: [serving.flashover.dev]
    resources: [modeldeployments/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # For service.inferencePool. The rule does nothing in a cluster without the extension.
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, create, patch, delete]
  # It makes link secrets, and can read no secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Only events say why a volume is not made or mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list, watch]
  {{- if $everywhere }}
  # It leaves alone a namespace that has a release of its own.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [flashover-operator-namespace]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}.nodes
  labels: {{- include "flashover.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
{{- range $role, $kind := dict $global ($everywhere | ternary "ClusterRole" "Role") (print $global ".nodes") "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "flashover.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
