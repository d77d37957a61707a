apiVersion: v1
kind: Service
metadata:
  name: {{ include "tensoryard.name" . }}
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
spec:
  # The name has one address for good, so that clients reconnect as soon as a new pod is ready.
  type: ClusterIP
  selector: {{- include "tensoryard.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470}
    - {name: http, port: 7471}
    {{- if .Values.tensorflow.rights }}
    - {name: grpc-tensorflow, port: 7472}
    {{- end }}
{{- if .Values.etcd.endpoints }}
---
# Gives each pod a name.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tensoryard.name" . }}-pods
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A daemon is ready only once it has caught up, for which the others must find it.
  publishNotReadyAddresses: true
  selector: {{- include "tensoryard.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470}
    - {name: http, port: 7471}
{{- end }}
