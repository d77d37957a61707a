image:
  # Build deploy/Dockerfile, and push it where the cluster can pull it.
  repository: tensoryard
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

resources:
  requests:
    cpu: "1"
  limits:
    memory: 4Gi
# The daemon's --memory-limit, in percent of the pod's limit. By default the daemon's own rule: half,
# or three quarters less 1 GiB if that is more.
memoryPercent: null
# For example {"ads*": 1GiB}.
quotas: {}

durability: journal
storage:
  # About four times the memory limit.
  size: 16Gi
  className: ""

tokens:
  # A Secret of your own, with the token file under the key `tokens`.
  existingSecret: ""
  # Otherwise the chart makes a token for each name, and keeps it through upgrades.
  rights:
    admin: ["admin:*"]

tls:
  # A Secret with tls.crt and tls.key, such as cert-manager makes.
  secret: ""
  # Require of clients a certificate that the Secret's ca.crt has signed.
  mutual: false

tensorflow:
  # With any, such as ["write:default"], port 7472 serves TensorFlow's clients without a token.
  rights: []

# A claim that is mounted, read-only, as --dataset-root.
datasetClaim: ""
extraArgs: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
