# This override serves the teams of a keys file, and puts the metrics behind a key (docs/keys.md):
#   export KEYS_DIR=/etc/nanoserve NANOSERVE_METRICS_KEY=$(openssl rand -hex 32)
#   docker compose -f compose.yaml -f compose.teams.yaml --profile monitoring up
services:
  router:
    environment:
      NANOSERVE_KEYS_FILE: /keys/keys.yaml
      NANOSERVE_METRICS_KEY: ${NANOSERVE_METRICS_KEY:?set it to the key that Prometheus is to send}
    volumes:
      # The folder is mounted, because a mount of the file would go on showing a replaced one.
      - ${KEYS_DIR:?set it to the folder of keys.yaml}:/keys:ro
  prometheus:
    command: [--config.file=/etc/prometheus/prometheus-with-key.yml, --storage.tsdb.path=/prometheus]
    secrets: [metrics-key]

secrets:
  metrics-key: {environment: NANOSERVE_METRICS_KEY}
