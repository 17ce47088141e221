# This is prometheus.yml for routers that have a metrics_key. compose.teams.yaml uses it.
global: {scrape_interval: 5s, evaluation_interval: 5s}
rule_files: [rules.yml]
scrape_configs:
  - job_name: nanoserve
    authorization: {credentials_file: /run/secrets/metrics-key}
    static_configs: [{targets: ["router:8001"]}]
