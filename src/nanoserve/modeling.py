"""What a plug-in's model is built from. Each layer hides sharding, adapters and the KV cache."""

from nanoserve.kernels.interface import Batch
from nanoserve.worker.layers import (
    ColumnParallelLinear,
    PagedAttention,
    RowParallelLinear,
    Vocabulary,
)
from nanoserve.worker.parts import Parts
from nanoserve.worker.shards import fused

__all__ = [
    "Batch",
    "ColumnParallelLinear",
    "PagedAttention",
    "Parts",
    "RowParallelLinear",
    "Vocabulary",
    "fused",
]
