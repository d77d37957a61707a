{{/* A StatefulSet's name must leave room for a shard's number, and the hash in its pods' labels. */}}
{{- define "tensoryard.name" -}}
{{- ternary .Release.Name (printf "%s-tensoryard" .Release.Name) (contains "tensoryard" .Release.Name) | trunc (ternary 47 52 (not (empty .Values.etcd.endpoints))) | trimSuffix "-" -}}
{{- end }}

{{- define "tensoryard.labels" -}}
app.kubernetes.io/name: tensoryard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* In bytes, from the pod's limit. */}}
{{- define "tensoryard.memoryLimit" -}}
{{- $given := required "resources.limits.memory is required" (dig "limits" "memory" "" .Values.resources) -}}
{{- $text := ternary (toString $given) (toString (int64 $given)) (kindIs "string" $given) -}}
{{- $number := regexFind "^[0-9]+(\\.[0-9]+)?" $text -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := trimPrefix $number $text -}}
{{- if not (and $number (hasKey $units $unit)) -}}
{{- fail (printf "resources.limits.memory must be a size such as 4Gi, got %q" $text) -}}
{{- end -}}
{{- $pod := mulf $number (get $units $unit) | int64 -}}
{{- if .Values.memoryPercent -}}
{{- div (mul $pod .Values.memoryPercent) 100 -}}
{{- else -}}
{{- max (div $pod 2) (sub (mul (div $pod 4) 3) 1073741824) -}}
{{- end -}}
{{- end }}

{{/* The kubelet's gRPC probes cannot use TLS. Takes the values and a path. */}}
{{- define "tensoryard.probe" -}}
{{- if (first .).tls.secret -}}
httpGet: {port: 7471, scheme: HTTPS, path: {{ last . }}}
{{- else -}}
grpc: {port: 7470}
{{- end }}
timeoutSeconds: 5
{{- end }}

{{/* Takes the root and a shard's name, which is empty outside a cluster. */}}
{{- define "tensoryard.shardLabels" -}}
{{- include "tensoryard.labels" (first .) }}
{{- with last . }}
tensoryard/shard: {{ quote . }}
{{- end }}
{{- end }}

{{- define "tensoryard.check" -}}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .Values.etcd.tls.mutual (not .Values.etcd.tls.secret) }}
{{- fail "etcd.tls.mutual needs etcd.tls.secret" }}
{{- end }}
{{- if and .Values.tensorflow.workers.count (not (and .Values.tensorflow.workers.image .Values.tensorflow.rights)) }}
{{- fail "tensorflow.workers.count needs tensorflow.workers.image and tensorflow.rights" }}
{{- end }}
{{- if not (kindIs "slice" .Values.etcd.endpoints) }}
{{- fail "etcd.endpoints must be a list, such as {etcd-0:2379,etcd-1:2379}" }}
{{- end }}
{{- range $key := list "shards" "replicas" }}
{{- $count := toString (get $.Values $key) }}
{{- if not (and (regexMatch "^[1-9][0-9]{0,3}$" $count) (le (int $count) 1024)) }}
{{- fail (printf "%s must be from 1 to 1024, got %q" $key $count) }}
{{- end }}
{{- if and (ne $count "1") (not $.Values.etcd.endpoints) }}
{{- fail (printf "%s above 1 needs etcd.endpoints" $key) }}
{{- end }}
{{- end }}
{{- end }}
