"""Times what hybrid models add: Qwen3.5's delta net, Gemma 4's widest heads, gpt-oss's experts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from benchmarks.gpu.experts import TOKEN_COUNTS, ExpertLayer, ExpertSteps
from benchmarks.gpu.kernels import KernelCase, KernelCases, report
from benchmarks.gpu.timing import copy_bandwidth
from benchmarks.support.models import CONFIGS, model_config
from nanoserve.kernels.batch import NO_STATE, Batch, StateBatch
from nanoserve.kernels.delta_net_sizes import delta_net_state_rows
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.layer_types import DeltaNetParams, LayerStates, NormParams
from nanoserve.kernels.matrices import ExpertWeights, Matrix
from nanoserve.kernels.quantized import DOUBLED_FP4, Factor, QuantizedWeight

GPT_OSS_20B = ExpertLayer(experts=32, per_token=4, hidden_size=2880, inner_size=2880)
_CONV_WIDTH = 4
_ROWS_PER_BLOCK = 128
_TOKENS_WITH_DRAFTS = 4
_MXFP4_GROUP_SIZE = 32


class DeltaNetCases:
    """Yields steps through one gated delta net layer. The default sizes are Qwen3.5-9B's."""

    def __init__(
        self,
        kernels: TritonKernels,
        key_heads: int = 16,
        head_size: int = 128,
        sequences: int = 128,
        length: int = 8192,
    ) -> None:
        self._kernels = kernels
        self._sequences = sequences
        self._length = length
        value_heads = 2 * key_heads
        sizes = key_heads, value_heads, head_size, head_size
        ones = partial(torch.ones, device=kernels.device)
        self._params = DeltaNetParams(
            *sizes,
            conv_weight=ones(_CONV_WIDTH, (2 * key_heads + value_heads) * head_size) / 2,
            decay_rates=ones(value_heads) / 16,
            decay_bias=ones(value_heads),
            norm=NormParams(ones(head_size), 1e-6),
        )
        num_rows = delta_net_state_rows(*sizes, _CONV_WIDTH)
        self._state_bytes = num_rows * head_size * torch.float32.itemsize
        num_blocks = sequences * math.ceil(num_rows / _ROWS_PER_BLOCK)
        self._tables = torch.randperm(num_blocks).view(sequences, -1)
        self._states = LayerStates(ones(num_blocks, _ROWS_PER_BLOCK, head_size), first_row=0)

    def __iter__(self) -> Iterator[KernelCase]:
        for count in self._sequences, 1:
            yield self._step(f"delta net decode, batch {count}", count, tokens=1, stored=1)
        tokens = _TOKENS_WITH_DRAFTS
        count = self._sequences // tokens
        yield self._step(f"delta net with drafts, {count} x {tokens}", count, tokens, stored=tokens)
        for count in 1, max(self._sequences // 16, 2):
            tokens = self._length // count
            yield self._step(f"delta net prefill, {count} x {tokens}", count, tokens, stored=1)

    def _step(self, name: str, count: int, tokens: int, stored: int) -> KernelCase:
        """Each of `count` sequences stores the state after each of its last `stored` tokens."""
        kernels = self._kernels
        params = self._params
        own_states = torch.arange(count * stored).view(count, stored)
        targets = torch.cat([torch.full((count, tokens - stored), NO_STATE), own_states], dim=1)
        unused = self._ints(torch.zeros(count * tokens))
        batch = Batch(
            token_ids=unused,
            positions=unused,
            rope_rows=unused,
            adapter_slots=unused,
            slot_mapping=unused,
            query_starts=self._ints(torch.arange(count + 1) * tokens),
            seq_lens=unused[:count],
            table_rows=unused[:count],
            block_tables=unused[:count, None],
            block_size=kernels.min_block_size,
            max_query_len=tokens,
            states=StateBatch(*map(self._ints, (own_states[:, 0], targets.ravel(), self._tables))),
        )
        out_width = params.value_heads * params.value_size
        shape = count * tokens, params.channels + out_width + 2 * params.value_heads
        x = torch.randn(shape, dtype=kernels.activation_dtype, device=kernels.device)
        call = partial(kernels.delta_net, x, params, self._states, batch)
        # This is the least that any kernel moves. The chunked form's scratch memory adds to it.
        token_bytes = x.nbytes + len(x) * out_width * x.itemsize
        return KernelCase(name, call, token_bytes + count * (1 + stored) * self._state_bytes)

    def _ints(self, values: Tensor) -> Tensor:
        return values.contiguous().to(self._kernels.device, torch.int32)


def wide_head_cases(
    kernels: TritonKernels, sequences: int = 64, length: int = 4096
) -> Iterator[KernelCase]:
    """Yields attention in a full layer of Gemma 4 26B-A4B."""
    config = model_config(CONFIGS / "qwen3-0.6b")  # Only its heads matter.
    config = replace(config, num_heads=16, num_kv_heads=2, head_size=512)
    cases = KernelCases(kernels, config, sequences, length)
    decode = cases.attention(
        f"heads of 512, decode, {sequences} x {length}", 1, [length] * sequences
    )
    yield replace(decode, sdpa=None)
    yield replace(cases.attention(f"heads of 512, prefill, {length}", length, [length]), sdpa=None)


def mxfp4_experts(kernels: TritonKernels, layer: ExpertLayer) -> ExpertWeights:
    def pack(outputs: int, inputs: int) -> Matrix:
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=kernels.device)
        scales_shape = outputs, math.ceil(inputs / _MXFP4_GROUP_SIZE)
        scales = Factor(
            codes.new_full(scales_shape, 2**-8, dtype=torch.bfloat16), _MXFP4_GROUP_SIZE
        )
        return kernels.pack(QuantizedWeight(codes, 4, (scales,), table=DOUBLED_FP4))

    # Stacking gives each expert a copy of its own.
    gate_up = pack(2 * layer.inner_size, layer.hidden_size)
    down = pack(layer.hidden_size, layer.inner_size)
    return kernels.stack_experts([gate_up] * layer.experts, [down] * layer.experts)


def report_experts(kernels: TritonKernels, layer: ExpertLayer, token_counts: Sequence[int]) -> None:
    weights = mxfp4_experts(kernels, layer)
    for tokens in token_counts:
        speed = ExpertSteps(kernels, layer, weights, tokens).describe_speed()
        print(f"{f'MXFP4 experts, {tokens} tokens':48} {speed}")


def full_size_cases(kernels: TritonKernels) -> Iterator[KernelCase]:
    return chain(DeltaNetCases(kernels), wide_head_cases(kernels))


def main() -> None:
    kernels = TritonKernels(torch.device("cuda"), torch.bfloat16)
    report(kernels, full_size_cases(kernels), copy_bandwidth(kernels))
    report_experts(kernels, GPT_OSS_20B, TOKEN_COUNTS)


if __name__ == "__main__":
    main()
