{{- if not .Values.tokens.existingSecret }}
{{- $name := printf "%s-tokens" (include "tensoryard.name" .) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $file := "" }}
{{- $own := ternary (dict) (dict "peer" (list "admin:*")) (empty .Values.etcd.endpoints) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
data:
  {{- range $who, $rights := merge $own .Values.tokens.rights }}
  {{- if not (and (regexMatch "^[A-Za-z0-9._-]{1,64}$" $who) (kindIs "slice" $rights) $rights) }}
  {{- fail (printf "tokens.rights: %q must be letters, digits and ._-, and have a list of rights" $who) }}
  {{- end }}
  {{- range $rights }}
  {{- if not (regexMatch "^(?i:read|write|admin):(\\*|[A-Za-z0-9.][A-Za-z0-9._/-]*\\*?)$" (toString .)) }}
  {{- fail (printf "tokens.rights: expected a right such as write:ads*, got %q" (toString .)) }}
  {{- end }}
  {{- end }}
  {{- $key := printf "%s.token" $who }}
  {{- $token := get $kept $key | b64dec | default (randAlphaNum 32) }}
  {{- $file = printf "%s%s %s %s\n" $file $who $token (join " " $rights) }}
  {{ $key }}: {{ b64enc $token }}
  {{- end }}
  tokens: {{ b64enc $file | quote }}
{{- end }}
