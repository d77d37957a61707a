image:
  # Build deploy/Dockerfile, and push it where the cluster can pull it.
  repository: tensoryard
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one of either needs etcd.endpoints. Drain a shard before you remove it.
shards: 1
# The daemons of each shard: a primary and its standbys.
replicas: 1
etcd:
  # With any, such as ["etcd-0.etcd:2379", "etcd-1.etcd:2379"], the daemons form a cluster.
  endpoints: []
  tls:
    # A Secret with the ca.crt that has signed etcd's certificate. It turns TLS on.
    secret: ""
    # Show etcd that Secret's tls.crt and tls.key.
    mutual: false
  # A Secret with USER:PASSWORD under the key `login`.
  loginSecret: ""

# Of each daemon.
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
  # A Secret of your own, with the token file under the key `tokens`. For a cluster, it also has
  # one of its tokens, with admin:*, under `peer.token`.
  existingSecret: ""
  # Otherwise the chart makes a token for each name, and keeps it through upgrades.
  rights:
    admin: ["admin:*"]

tls:
  # A Secret with tls.crt and tls.key, such as cert-manager makes. A cluster also needs its ca.crt.
  secret: ""
  # Require of clients a certificate that the Secret's ca.crt has signed.
  mutual: false

tensorflow:
  # With any, such as ["write:default"], port 7472 serves TensorFlow's clients without a token.
  rights: []
  # A claim that is mounted at /checkpoints as --checkpoint-root. Trainers mount it there too.
  checkpointClaim: ""
  # TensorFlow's tf.data workers. They need tensorflow.rights.
  workers:
    count: 0
    # An image with the trainers' version of TensorFlow.
    image: ""
    resources: {}

# A claim that the daemon and the workers mount, read-only, at /datasets. It is --dataset-root.
datasetClaim: ""
extraArgs: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
