operator:
  # No image is published: build both with `make images`. An empty tag is the chart's appVersion.
  image: {repository: rljob-operator, tag: "", pullPolicy: IfNotPresent}
  # One acts, and any other stands by to take its Lease.
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # How often trainers are asked for their progress.
  pollSeconds: 5
  # How often everything is listed again, in case a watch missed a deletion.
  resyncSeconds: 120

trainer:
  # For trainer and generation pods. A running attempt keeps the image that it started with.
  image: {repository: rljob-trainer, tag: "", pullPolicy: IfNotPresent}
  # The group that the kubelet gives a ReadWriteOnce volume to. Most shared volumes ignore it: see docs/operations.md.
  # Set it to null on OpenShift, which picks one.
  fsGroup: 65532
  # Job pods request the CPU and host memory that `rljob plan` says, unless their template sets its own.
  # Turn it off where a Kueue ClusterQueue covers GPUs alone, or a LimitRange has smaller default limits.
  requestResources: true

selftest:
  # The pod of `helm test`, which runs `rljob selftest` from the trainer image. 0 GPUs tests a node's CPU.
  gpus: 1
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]

# For the operator and for jobs, so each must exist in the jobs' namespaces too.
imagePullSecrets: []

# The namespaces to serve, with a Role in each. Empty is all of them, with a ClusterRole.
namespaces: []

# A job that cannot train gives back the pods that it has after this long, and tries again later.
stallTimeoutSeconds: 300

# The wait after a failed attempt starts at 5 s and doubles up to this.
maxBackoffSeconds: 300

crd:
  # Turn off where someone with cluster-wide rights applies the two files in crds/.
  install: true

kueue:
  # Admit jobs that have the label kueue.x-k8s.io/queue-name through Kueue, which must be installed first.
  enabled: false

metrics:
  # Who may reach vLLM's port from outside its job, as NetworkPolicy peers. Without the token only /metrics answers.
  peers:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
  # These two are made where the Prometheus Operator's CRDs exist. Pods also carry prometheus.io annotations.
  podMonitor: {enabled: true, interval: 15s, labels: {}}
  prometheusRule: {enabled: true, labels: {}}
  # ConfigMaps for Grafana's dashboard sidecar.
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
