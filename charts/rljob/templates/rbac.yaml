{{- $name := printf "%s-%s" (include "rljob.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rljob.name" . }}
  namespace: {{ quote .Release.Namespace }}
{{- range .Values.namespaces | default (list "") }}
{{- include "rljob.grant" (dict "root" $ "namespace" . "name" $name "rules" (include "rljob.rules" $)) }}
{{- end }}
{{- $lease := list
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "create"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get" "update")
    "resourceNames" (list (include "rljob.name" .))) }}
{{- include "rljob.grant" (dict "root" $ "namespace" .Release.Namespace "name" (printf "%s-lease" $name) "rules" (toYaml $lease)) }}
{{- if .Values.kueue.enabled }}
{{- $rules := "- {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors], verbs: [get]}" }}
{{- include "rljob.grant" (dict "root" $ "namespace" "" "name" (printf "%s-flavors" $name) "rules" $rules) }}
{{- end }}
