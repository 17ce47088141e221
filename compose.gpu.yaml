# This override runs one worker on each of GPUS NVIDIA GPUs, and needs driver 580 or later.
# Use it instead of compose.tp2.yaml:
#   GPUS=2 docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  worker:
    build: {target: gpu-worker}
    shm_size: 2gb # NCCL needs shared memory.
    volumes:
      - triton-cache:/triton-cache
    environment:
      NANOSERVE_DEVICE: cuda
      # The default, 0.9, is the threshold of the NanoserveMemoryHigh alert.
      NANOSERVE_GPU_MEMORY_UTILIZATION: "0.85"
      NANOSERVE_TENSOR_PARALLEL_SIZE: ${GPUS:-1}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu]

volumes:
  triton-cache:
