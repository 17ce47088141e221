# Three images: `service` runs the router or the scheduler, and has no torch; `worker` and
# `gpu-worker` run any command.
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
# Where some Kubernetes platforms mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# With a volume there, a restarted worker does not compile its kernels again.
ENV TRITON_CACHE_DIR=/triton-cache
# Triton compiles a little C when it starts. PyPI's torch brings CUDA 13, which needs driver 580.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* && install -d -o nanoserve /triton-cache
RUN pip install --constraint constraints.txt torch
COPY --from=wheel /opt/nanoserve/wheels wheels/
RUN pip install --constraint constraints.txt wheels/*.whl
USER 1000

FROM base AS worker
# Its torch cannot use a GPU, so one that the container can see is no mistake.
ENV NANOSERVE_DEVICE=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY --from=wheel /opt/nanoserve/wheels wheels/
RUN pip install --constraint constraints.txt wheels/*.whl
USER 1000
