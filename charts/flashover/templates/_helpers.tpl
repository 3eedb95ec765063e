{{- define "flashover.name" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "flashover.selector" -}}
app.kubernetes.io/name: flashover-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "flashover.labels" -}}
{{ include "flashover.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "flashover.metadata" -}}
name: {{ include "flashover.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "flashover.labels" . | nindent 2 }}
{{- end }}

{{/* What the operator reads: the values, with the tag filled in. */}}
{{- define "flashover.values" -}}
{{ merge (deepCopy .Values) (dict "image" (dict "tag" .Chart.AppVersion)) | toJson }}
{{- end }}

{{- define "flashover.image" -}}
{{- $image := (include "flashover.values" . | fromJson).image -}}
{{ with $image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ $image.operator }}:{{ $image.tag }}
{{- with $image.digests.operator }}@{{ . }}{{ end }}
{{- end }}
