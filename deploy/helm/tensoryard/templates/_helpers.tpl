{{/* A StatefulSet's name must leave room for the hash in its pods' labels. */}}
{{- define "tensoryard.name" -}}
{{- ternary .Release.Name (printf "%s-tensoryard" .Release.Name) (contains "tensoryard" .Release.Name) | trunc 52 | trimSuffix "-" -}}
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
