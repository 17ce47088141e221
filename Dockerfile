# This file builds three images. `service` runs the router or the scheduler, and has no torch.
# `worker` (for CPUs) and `gpu-worker` can run any nanoserve command.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/nanoserve/venv/bin:$PATH PIP_NO_CACHE_DIR=1 HF_HOME=/models
RUN useradd --uid 1000 --create-home nanoserve && install -d -o nanoserve /models /cluster-key
WORKDIR /opt/nanoserve
COPY constraints.txt pyproject.toml ./
RUN python -m venv /opt/nanoserve/venv \
    && pip install --constraint constraints.txt pip \
    && pip install --constraint constraints.txt --group services
ENTRYPOINT ["nanoserve"]

FROM base AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . source/
RUN pip wheel --build-constraint constraints.txt --no-deps --wheel-dir wheels ./source

FROM base AS service
COPY --from=wheel /opt/nanoserve/wheels wheels/
RUN pip install --no-deps wheels/*.whl
USER 1000

FROM base AS gpu-worker
# Some Kubernetes platforms mount the NVIDIA driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Mount a volume here, so that a restarted worker does not compile its kernels again.
ENV TRITON_CACHE_DIR=/triton-cache
# Triton needs a C compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* && install -d -o nanoserve /triton-cache
# PyPI's torch comes with CUDA 13, which needs driver 580 or later.
RUN pip install --constraint constraints.txt torch
COPY --from=wheel /opt/nanoserve/wheels wheels/
RUN pip install --constraint constraints.txt wheels/*.whl
USER 1000

FROM base AS worker
# This image has the CPU build of torch. With the default device, auto, a worker would refuse to
# start if the container could see a GPU.
ENV NANOSERVE_DEVICE=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY --from=wheel /opt/nanoserve/wheels wheels/
RUN pip install --constraint constraints.txt wheels/*.whl
USER 1000
