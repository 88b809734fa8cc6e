{{- /* Each signal is a pool's total. KEDA divides it by the target to get a number of replicas. */}}
{{- $job := printf "{job=%q}" (include "kvmesh.job" .) }}
{{- $signals := dict "router" "kvmesh_requests_active" "prefill" "kvmesh_prompt_tokens_pending" "decode" "kvmesh_occupancy_ratio" }}
{{- range $component, $pool := include "kvmesh.components" . | fromYaml }}
{{- if $pool.autoscaling.enabled }}
{{- $series := printf "avg_over_time(%s%s[1m]) and %s%s" (get $signals $component) $job (get $signals $component) $job }}
{{- if ne $component "router" }}
{{- $series = printf "avg_over_time(%s%s[1m]) and on (instance) kvmesh_worker_role{job=%q, role=%q} == 1" (get $signals $component) $job (include "kvmesh.job" $) $component }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvmesh.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int $pool.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    {{- end }}
    name: {{ include "kvmesh.name" $ }}-{{ $component }}
  minReplicaCount: {{ $pool.autoscaling.minReplicas }}
  maxReplicaCount: {{ $pool.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:  # slowly, since a replica takes minutes to return and its cache is lost
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ printf "sum(%s)" $series | quote }}
        threshold: {{ float64 $pool.autoscaling.target | printf "%f" | quote }}
        ignoreNullValues: "false"  # or a broken scrape would read as no load
{{- end }}
{{- end }}
