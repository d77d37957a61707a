{{- include "tensoryard.check" . }}
{{- $name := include "tensoryard.name" . }}
{{- $pod := printf "$(POD_NAME).%s-pods.%s.svc" $name .Release.Namespace }}
{{- range $number := until (int .Values.shards) }}
{{- with $ }}
{{- $shard := ternary "" (toString $number) (empty .Values.etcd.endpoints) }}
{{- $set := list $name $shard | compact | join "-" }}
{{- $labels := include "tensoryard.shardLabels" (list . $shard) }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $set }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $set }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ $name }}{{ if $shard }}-pods{{ end }}
  {{- if $shard }}
  # After a crash of them all, the first may have to wait for the one that has every write.
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # They would set variables such as TENSORYARD_PORT, beside those that the daemon reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- if $shard }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tensoryard
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if $shard }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- end }}
          args:
            - --data-dir=/data/tensoryard
            - {{ printf "--durability=%s" .Values.durability | quote }}
            - --memory-limit={{ include "tensoryard.memoryLimit" . }}
            - --tokens=/secrets/tokens/tokens
            - --log-format=json
            {{- range $containers, $size := .Values.quotas }}
            - {{ printf "--quota=%s=%v" $containers (ternary $size (int64 $size) (kindIs "string" $size)) | quote }}
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- with .Values.tensorflow.rights }}
            - --tensorflow-listen=0.0.0.0:7472
            - {{ printf "--tensorflow-rights=%s" (join "," .) | quote }}
            - --advertise={{ ternary (printf "%s.%s.svc" $name $.Release.Namespace) $pod (empty $shard) }}:7472
            {{- end }}
            {{- if $shard }}
            - {{ printf "--etcd=%s" (join "," .Values.etcd.endpoints) | quote }}
            - --cluster={{ printf "%s.%s" .Release.Name .Release.Namespace | trunc 54 }}.{{ printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 8 }}
            - --shard={{ $shard }}
            - --peer-address={{ $pod }}:7470
            - --peer-token-file=/secrets/tokens/peer.token
            {{- if .Values.tls.secret }}
            - --peer-ca=/secrets/tls/ca.crt
            - --peer-server-name={{ $name }}.{{ .Release.Namespace }}.svc
            {{- end }}
            {{- if .Values.etcd.tls.secret }}
            - --etcd-ca=/secrets/etcd-tls/ca.crt
            {{- end }}
            {{- if .Values.etcd.tls.mutual }}
            - --etcd-cert=/secrets/etcd-tls/tls.crt
            - --etcd-key=/secrets/etcd-tls/tls.key
            {{- end }}
            {{- if .Values.etcd.loginSecret }}
            - --etcd-login-file=/secrets/etcd-login/login
            {{- end }}
            {{- end }}
            {{- if .Values.datasetClaim }}
            - --dataset-root=/datasets
            {{- end }}
            {{- if .Values.tensorflow.checkpointClaim }}
            - --checkpoint-root=/checkpoints
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
            {{- if .Values.tensorflow.rights }}
            - {name: grpc-tensorflow, containerPort: 7472}
            {{- end }}
          # Recovery may take an hour before the pod is given up.
          startupProbe: {{- include "tensoryard.probe" (list .Values "/readyz") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe: {{- include "tensoryard.probe" (list .Values "/readyz") | nindent 12 }}
          livenessProbe: {{- include "tensoryard.probe" (list .Values "/healthz") | nindent 12 }}
            failureThreshold: 12
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.etcd.tls.secret }}
            - {name: etcd-tls, mountPath: /secrets/etcd-tls, readOnly: true}
            {{- end }}
            {{- if .Values.etcd.loginSecret }}
            - {name: etcd-login, mountPath: /secrets/etcd-login, readOnly: true}
            {{- end }}
            {{- if .Values.datasetClaim }}
            - {name: datasets, mountPath: /datasets, readOnly: true}
            {{- end }}
            {{- if .Values.tensorflow.checkpointClaim }}
            - {name: checkpoints, mountPath: /checkpoints}
            {{- end }}
      volumes:
        - name: tokens
          secret:
            secretName: {{ .Values.tokens.existingSecret | default (printf "%s-tokens" $name) | quote }}
            items:
              - {key: tokens, path: tokens}
              {{- if $shard }}
              - {key: peer.token, path: peer.token}
              {{- end }}
        {{- with .Values.etcd.tls.secret }}
        - name: etcd-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.etcd.loginSecret }}
        - name: etcd-login
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.datasetClaim }}
        - name: datasets
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- with .Values.tensorflow.checkpointClaim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
{{- end }}
{{- end }}
