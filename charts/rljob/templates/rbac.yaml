{{- $name := printf "%s-%s" (include "rljob.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ quote .Release.Namespace }}
{{- range .Values.namespaces | default (list "") }}
{{- include "rljob.grant" (dict "root" $ "namespace" . "name" $name "rules" (include "rljob.rules" $)) }}
{{- end }}
{{- if .Values.kueue.enabled }}
{{- $rules := "- {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors], verbs: [get]}" }}
{{- include "rljob.grant" (dict "root" $ "namespace" "" "name" (printf "%s-flavors" $name) "rules" $rules) }}
{{- end }}
