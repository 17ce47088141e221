global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: nanoserve
    static_configs:
      - targets: ["router:8001"] # routers speak for their schedulers and workers
