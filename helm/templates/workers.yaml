{{- range $component, $pool := omit (include "kvmesh.components" . | fromYaml) "router" }}
{{- $leader := dict "root" $ "component" $component "pool" $pool }}
{{- $follower := merge (dict "follower" true) $leader }}
{{- range list $leader $follower }}
{{- $_ := set . "container" (include "kvmesh.workerContainer" .) }}
{{- end }}
---
{{- if eq (int $pool.nodes) 1 }}
{{ include "kvmesh.deployment" $leader }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "kvmesh.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated  # rank 0 is not ready until the others have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $pool.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ $pool.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "kvmesh.pod" $leader | nindent 6 }}
    workerTemplate:
      {{- include "kvmesh.pod" $follower | nindent 6 }}
{{- end }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
{{- $component := ternary "workers" $role $.Values.sharedPod.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvmesh.metadata" (list $ (printf "%s-headless" $role)) | nindent 2 }}
spec:
  clusterIP: None
  # Routers hear from each worker whether it is ready, sooner than DNS could tell them.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvmesh.selector" (list $ $component) | nindent 4 }}
    {{- if gt (int (get $.Values $role).nodes) 1 }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  {{- $ports := list }}
  {{- range include "kvmesh.workers" (list $ $component) | fromYamlArray }}
  {{- if eq .role $role }}
  {{- $ports = dict "name" (printf "tcp-%d" (int .port)) "port" .port | append $ports }}
  {{- end }}
  {{- end }}
  {{- with $ports }}
  ports: {{ toJson . }}
  {{- end }}
{{- end }}
