{{- define "rljob.name" -}}
{{ printf "%s-operator" .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "rljob.selector" -}}
app.kubernetes.io/name: rljob-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rljob.image" -}}
{{ .image.repository }}:{{ .image.tag | default .chart.AppVersion }}
{{- end }}

{{- define "rljob.rules" -}}
- {apiGroups: [rljob.dev], resources: [rljobs], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [rljob.dev], resources: [rlsweeps], verbs: [list, watch]}
- {apiGroups: [rljob.dev], resources: [rljobs/status, rlsweeps/status], verbs: [patch]}
- {apiGroups: [batch], resources: [jobs], verbs: &all [get, list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [statefulsets], verbs: *all}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: *all}
- {apiGroups: [""], resources: [configmaps, services], verbs: *all}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create]}
- {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
{{- if .Values.kueue.enabled }}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: *all}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
{{- end }}
{{- end }}

{{/*
Renders a Role and binds it to the operator's ServiceAccount. With an empty namespace, it renders a ClusterRole.
The argument is a dict with root (the chart's context), namespace, name and rules.
*/}}
{{- define "rljob.grant" }}
{{- $kind := ternary "Role" "ClusterRole" (ne .namespace "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
  {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rljob.name" .root }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}
