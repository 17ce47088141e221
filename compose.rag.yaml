# This override adds an embedding model and a reranker behind the same router, both on the CPU:
#   docker compose -f compose.yaml -f compose.rag.yaml up
# Set EMBEDDING_MODEL and RERANK_MODEL to serve others. It may follow either of the other overrides.

# These services do not take compose.yaml's x-settings, which describe the chat model.
x-settings: &settings
  NANOSERVE_HOST: 0.0.0.0
  NANOSERVE_PROBE_PORT: "8001"
  NANOSERVE_CLUSTER_KEY_FILE: /cluster-key/key
  NANOSERVE_LOG_FORMAT: json

x-embedding: &embedding
  <<: *settings
  NANOSERVE_MODEL: ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
  NANOSERVE_SCHEDULER_ADDRESS: embedding-scheduler:50052
  NANOSERVE_PLAN_ADDRESS: embedding-scheduler:50053

x-rerank: &rerank
  <<: *settings
  NANOSERVE_MODEL: ${RERANK_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}
  NANOSERVE_SCHEDULER_ADDRESS: rerank-scheduler:50052
  NANOSERVE_PLAN_ADDRESS: rerank-scheduler:50053

services:
  router:
    # A router's setting for one model, such as served_model_name, goes after that model's name.
    command:
      - router
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct},scheduler_address=scheduler:50052
      - ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2},scheduler_address=embedding-scheduler:50052
      - ${RERANK_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2},scheduler_address=rerank-scheduler:50052
    environment:
      NANOSERVE_MODEL: ""
      NANOSERVE_SCHEDULER_ADDRESS: ""
    depends_on: [embedding-scheduler, embedding-worker, rerank-scheduler, rerank-worker]

  embedding-scheduler:
    extends: {file: compose.yaml, service: scheduler}
    environment: !override
      <<: *embedding
      NANOSERVE_OTLP_ENDPOINT:
  embedding-worker:
    extends: {file: compose.yaml, service: worker}
    environment: !override
      <<: *embedding
      HF_TOKEN:

  rerank-scheduler:
    extends: {file: compose.yaml, service: scheduler}
    environment: !override
      <<: *rerank
      NANOSERVE_OTLP_ENDPOINT:
  rerank-worker:
    extends: {file: compose.yaml, service: worker}
    environment: !override
      <<: *rerank
      HF_TOKEN:
