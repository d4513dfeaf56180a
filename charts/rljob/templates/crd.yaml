{{- /* A template, and not in crds/, because Helm never upgrades what is there. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/rljobs.yaml" }}
---
{{ .Files.Get "files/rlsweeps.yaml" }}
{{- end }}
