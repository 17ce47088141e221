# Two tensor-parallel workers on the CPU, in a container each:
#   docker compose -f compose.yaml -f compose.tp2.yaml up
services:
  router:
    depends_on: [worker-1]
  worker:
    environment: &two-ranks
      NANOSERVE_TENSOR_PARALLEL_SIZE: "2"
  worker-1:
    extends: {file: compose.yaml, service: worker}
    command: [worker, --rank, "1"]
    environment: *two-ranks
