{{- if .Values.serviceMonitor.enabled }}
{{- $labels := merge (include "flashover.labels" . | fromYaml) .Values.serviceMonitor.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "flashover.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "flashover.selector" . | nindent 6 }}
  endpoints:
    - port: http
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "flashover.name" . }}-models
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  {{- if eq .Values.scope "cluster" }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {serving.flashover.dev/role: api}
  endpoints:
    - port: http
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "flashover.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "flashover.labels" . | fromYaml) .Values.dashboard.labels | toJson }}
data:
  flashover.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
