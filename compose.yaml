# `docker compose up` serves gRPC on 127.0.0.1:50051 and HTTP on 8000. MODEL names another model.
# docs/deployment.md has the overrides and the monitoring profile.
name: nanoserve

x-service: &service
  build: {context: ., target: service}
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    NANOSERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    NANOSERVE_HOST: 0.0.0.0
    NANOSERVE_PROBE_PORT: "8001"
    NANOSERVE_SCHEDULER_ADDRESS: scheduler:50052
    NANOSERVE_PLAN_ADDRESS: scheduler:50053
    NANOSERVE_TRUST_NETWORK: "true" # compose's own, which stays within this host
    NANOSERVE_LOG_FORMAT: json
    NANOSERVE_LOG_REQUESTS: "true"
    # These pass through from the shell, if they are set there.
    NANOSERVE_API_KEYS:
    NANOSERVE_ADMIN_KEY:
    NANOSERVE_OTLP_ENDPOINT:
    HF_TOKEN:
  volumes:
    - models:/models
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, sys
        probe = http.client.HTTPConnection("127.0.0.1", 8001)
        probe.request("GET", "/health")
        sys.exit(probe.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 30m # as load_timeout; the first start downloads the model

services:
  router:
    <<: *service
    command: [router]
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    # So that it is the first to stop, and its streams can finish.
    depends_on: [scheduler, worker]
  scheduler:
    <<: *service
    command: [scheduler]
  worker:
    <<: *service
    build: {context: ., target: worker}
    command: [worker]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: [127.0.0.1:3000:3000]
    environment: # anyone who can reach it may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/nanoserve.json
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro

volumes:
  models:
  prometheus:
