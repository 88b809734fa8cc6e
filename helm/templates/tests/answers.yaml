apiVersion: v1
kind: Pod
metadata:
  {{- include "kvmesh.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvmesh.podBasics" . | nindent 2 }}
  restartPolicy: Never
  {{- range $key, $value := pick .Values.router "nodeSelector" "tolerations" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "kvmesh.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c]
      args:
        - |
          import json, os, ssl, urllib.request as http

          # The routers' certificate is for their public name, and not for this Service's.
          unchecked = http.HTTPSHandler(context=ssl._create_unverified_context())
          key = os.environ.get("KVMESH_API_KEY", "").split(",")[0].strip()
          headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
          body = {"prompt": "Hello, world. " * 16, "max_tokens": 8, "ignore_eos": True}
          request = http.Request(os.environ["URL"], json.dumps(body).encode(), headers)
          reply = json.load(http.build_opener(unchecked).open(request, timeout=120))
          print(reply)
          assert reply["usage"]["completion_tokens"] == 8
      env:
        - name: URL
          value: {{ include "kvmesh.scheme" . }}://{{ include "kvmesh.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.httpPort }}/v1/completions
        {{- include "kvmesh.secretVariable" (list . "KVMESH_API_KEY" "apiKey") | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 128Mi}
      securityContext:
        {{- include "kvmesh.unprivileged" . | nindent 8 }}
