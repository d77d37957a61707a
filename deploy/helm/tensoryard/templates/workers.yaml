{{- if .Values.tensorflow.workers.count }}
{{- $daemon := include "tensoryard.name" . }}
{{- $name := printf "%s-workers" ($daemon | trunc 44 | trimSuffix "-") }}
{{- $labels := printf "app.kubernetes.io/name: tensoryard-workers\napp.kubernetes.io/instance: %q" .Release.Name }}
# Gives each worker a name, at which it returns after a restart.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # The daemon looks a worker's name up as soon as the worker starts.
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 7473}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int .Values.tensorflow.workers.count }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: {{ .Values.tensorflow.workers.image | quote }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          command:
            - python
            - -c
            - |
              import sys, tensorflow as tf
              service = tf.data.experimental.service
              service.WorkerServer(service.WorkerConfig(*sys.argv[1:], port=7473)).join()
          args:
            - {{ $daemon }}.{{ .Release.Namespace }}.svc:7472
            - $(POD_NAME).{{ $name }}.{{ .Release.Namespace }}.svc:7473
          ports:
            - {name: grpc, containerPort: 7473}
          resources: {{- toYaml .Values.tensorflow.workers.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          {{- with .Values.datasetClaim }}
          volumeMounts:
            - {name: datasets, mountPath: /datasets, readOnly: true}
      volumes:
        - name: datasets
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
          {{- end }}
{{- end }}
