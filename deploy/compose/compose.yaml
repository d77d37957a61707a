# The daemon, and a Prometheus that watches it. Run ./make-secrets first.
name: tensoryard

services:
  tensoryard:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    image: tensoryard
    environment:
      TENSORYARD_TOKENS: /secrets/tokens
      TENSORYARD_LOG_FORMAT: json
    # Other machines cannot connect. Before opening these ports to them, turn TLS on.
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]
    volumes:
      - data:/data
      # A folder, since a mounted file would keep its old contents when an editor replaces it.
      - ./secrets/daemon:/secrets:ro
    mem_limit: 4g
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 1m

  prometheus:
    image: docker.io/prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - metrics:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./secrets/prometheus:/etc/prometheus/secrets/prometheus:ro
    restart: unless-stopped

volumes:
  data:
  metrics:
