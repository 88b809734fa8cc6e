# One node with 8 GPUs. Both pools share a pod, since separate pods usually cannot use NVLink.
model: Qwen/Qwen3-32B
shmSize: 16Gi

sharedPod:
  enabled: true
prefill:  # GPUs 0 to 3
  replicas: 2
  tp: 2
decode:  # GPUs 4 to 7
  replicas: 2
  tp: 2
  resources:
    requests: {cpu: 32, memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  size: 200Gi
  accessModes: [ReadWriteOnce]
router:
  extraVolumes:  # in place of that claim, so that routers can run on any node
    - {name: cache, emptyDir: {}}
