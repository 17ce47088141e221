"""Builds the answer to GetModelInfo, for the gRPC service and for `LLM`."""

from nanoserve.common.api.sampling_params import sampling_to_proto
from nanoserve.common.cluster.cache_groups import num_kvcache_blocks
from nanoserve.protos.inference_pb2 import GetModelInfoResponse
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.text.pipeline import TextPipeline


def describe_model(
    pipeline: TextPipeline, capabilities: Capabilities, name: str
) -> GetModelInfoResponse:
    """`name` comes from `pipeline.check_model`. For an adapter, this may have to read its files."""
    return GetModelInfoResponse(
        model=name,
        task=capabilities.task,
        models=[pipeline.model_name],
        fingerprint=pipeline.fingerprint(capabilities, name),
        adapters=pipeline.adapter_names,
        max_seq_len=capabilities.max_seq_len,
        vocab_size=pipeline.vocab_size,
        eos_token_ids=pipeline.generation_config.eos_token_ids,
        default_sampling=sampling_to_proto(pipeline.generation_config.defaults),
        has_chat_template=pipeline.template.source is not None,
        dtype=capabilities.dtype,
        implementation=capabilities.implementation,
        kernels=capabilities.kernels,
        batch_invariant=capabilities.batch_invariant,
        tensor_parallel_size=capabilities.tensor_parallel_size,
        pipeline_parallel_size=capabilities.pipeline_parallel_size,
        max_num_seqs=capabilities.max_num_seqs,
        kvcache_block_size=capabilities.block_size,
        num_kvcache_blocks=num_kvcache_blocks(capabilities),
    )
