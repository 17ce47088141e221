# This override runs two tensor-parallel workers on the CPU, which all-reduce through shared memory:
#   docker compose -f compose.yaml -f compose.tp2.yaml up
services:
  worker:
    environment:
      NANOSERVE_TENSOR_PARALLEL_SIZE: "2"
