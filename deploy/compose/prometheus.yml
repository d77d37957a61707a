global:
  scrape_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tensoryard
    authorization:
      credentials_file: secrets/prometheus/token
    static_configs:
      - targets: ["tensoryard:7471"]
