global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: nanoserve
    static_configs:
      # Routers also report the metrics of their schedulers and workers.
      - targets: ["router:8001"]
