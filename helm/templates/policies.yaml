{{- range $component, $pool := include "kvmesh.components" . | fromYaml }}
{{- if $pool.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvmesh.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $pool.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # or a pod that cannot start would block a node's drain
  selector:
    matchLabels:
      {{- include "kvmesh.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvmesh.metadata" (list .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvmesh.selector" (list .) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On any port, since links and rendezvous stores take free ones.
    - from:
        - podSelector:
            matchLabels:
              {{- include "kvmesh.selector" (list .) | nindent 14 }}
    - ports:
        {{- range include "kvmesh.scrapedWorkers" . | fromYamlArray }}
        - port: {{ .metricsPort }}
        {{- end }}
      {{- with $policy.scrapers }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvmesh.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvmesh.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with $policy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{port: 8000}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
