{{- $name := include "tensoryard.name" . }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
spec:
  # A second daemon would hold other data.
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "tensoryard.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensoryard.labels" . | nindent 8 }}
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
            - --advertise={{ $name }}.{{ $.Release.Namespace }}.svc:7472
            {{- end }}
            {{- if .Values.datasetClaim }}
            - --dataset-root=/datasets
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
            {{- if .Values.datasetClaim }}
            - {name: datasets, mountPath: /datasets, readOnly: true}
            {{- end }}
      volumes:
        - name: tokens
          secret:
            secretName: {{ .Values.tokens.existingSecret | default (printf "%s-tokens" $name) | quote }}
            items: [{key: tokens, path: tokens}]
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.datasetClaim }}
        - name: datasets
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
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
