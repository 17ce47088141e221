"""What a plug-in's model is built from. Each layer hides sharding, adapters and the KV cache."""

from nanoserve.kernels.batch import Batch
from nanoserve.worker.distributed.shards import fused
from nanoserve.worker.models.layers import ColumnParallelLinear, PagedAttention, RowParallelLinear
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.vocabulary import Vocabulary

__all__ = [
    "Batch",
    "ColumnParallelLinear",
    "PagedAttention",
    "Parts",
    "RowParallelLinear",
    "Vocabulary",
    "fused",
]
