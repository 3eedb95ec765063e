{{- /* A template, because Helm never upgrades what is under crds/. Its annotation makes an uninstall keep it. */ -}}
{{- if .Values.crd.enabled }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
