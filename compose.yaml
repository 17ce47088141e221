# `docker compose up` serves gRPC on 127.0.0.1:50051 and HTTP on 127.0.0.1:8000. Set MODEL to serve
# another model. docs/deployment.md describes the override files and the monitoring profile.
name: nanoserve

x-settings: &settings
  NANOSERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  NANOSERVE_HOST: 0.0.0.0
  NANOSERVE_PROBE_PORT: "8001"
  NANOSERVE_SCHEDULER_ADDRESS: scheduler:50052
  NANOSERVE_PLAN_ADDRESS: scheduler:50053
  NANOSERVE_CLUSTER_KEY_FILE: /cluster-key/key # The first service to start creates this file.
  NANOSERVE_LOG_FORMAT: json
  NANOSERVE_LOG_REQUESTS: "true"

x-service: &service
  build: {context: ., target: service}
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - cluster-key:/cluster-key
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
    # This equals load_timeout, because the first start downloads the model.
    start_period: 30m

# An environment variable without a value takes its value from your shell, if it is set there.
services:
  router:
    <<: *service
    command: [router]
    environment:
      <<: *settings
      # No key is needed while the ports are published only on loopback. If you publish them on
      # another address, remove this setting and set API keys.
      NANOSERVE_ALLOW_ANONYMOUS: "true"
      NANOSERVE_API_KEY:
      NANOSERVE_API_KEYS:
      NANOSERVE_ADMIN_KEY:
      NANOSERVE_ALLOWED_HOSTS:
      NANOSERVE_OTLP_ENDPOINT:
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    # This makes Compose stop the router first, so that its open streams can finish.
    depends_on: [scheduler, worker]
  scheduler:
    <<: *service
    command: [scheduler]
    environment:
      <<: *settings
      NANOSERVE_OTLP_ENDPOINT:
    volumes:
      - cluster-key:/cluster-key
  worker:
    <<: *service
    build: {context: ., target: worker}
    # All the ranks run in this container, so that they can communicate over shared memory and loopback.
    command: [worker, --node-rank, "0"]
    environment:
      <<: *settings
      NANOSERVE_MODEL_IMPL:
      HF_TOKEN:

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
    # Anyone who can reach Grafana may view the dashboard, and there is no account to log in to.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/nanoserve.json
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro

volumes:
  cluster-key:
  models:
  prometheus:
