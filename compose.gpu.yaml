# Workers on NVIDIA GPUs, one each, with driver 580 or later. Use it in place of compose.tp2.yaml:
#   GPUS=2 docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  worker:
    build: {target: gpu-worker}
    shm_size: 2gb # for NCCL
    volumes:
      - triton-cache:/triton-cache
    environment:
      NANOSERVE_DEVICE: cuda
      NANOSERVE_GPU_MEMORY_UTILIZATION: "0.85" # clear of the memory alert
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
