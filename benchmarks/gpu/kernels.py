"""Times each kernel against the GPU's copy bandwidth, and attention beside torch's SDPA."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu.timing import FailureCollector, copy_bandwidth, seconds_per_call, verdict
from benchmarks.support.models import CONFIGS, model_config
from nanoserve import ModelConfig
from nanoserve.kernels.batch import Batch, SamplingMetadata
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.layer_types import AttentionHeads, AttentionParams, NormParams
from nanoserve.kernels.matrices import LoraWeights

_BLOCK_SIZE = 16
_DECODE_GOAL = 0.85  # as a share of an H100's copy bandwidth
_LORA_RANK = 16
_LORA_SLOTS = 8


@dataclass(frozen=True)
class KernelCase:
    """One kernel call to time, which makes one line of the report."""

    name: str
    call: Callable[[], object]
    num_bytes: int = 0  # what a memory-bound call must read and write
    operations: int = 0  # the floating-point operations of a compute-bound call
    sdpa: Callable[[], object] | None = None  # the same attention in torch, on unpaged keys
    goal: float | None = None


class KernelCases:
    """Yields the cases for a model's sizes. At the default sizes, their data overflows L2."""

    def __init__(
        self, kernels: TritonKernels, config: ModelConfig, sequences: int = 256, length: int = 1024
    ) -> None:
        self._kernels = kernels
        self._config = config
        self._sequences = sequences
        self._length = length
        self._heads = AttentionHeads(config.num_heads, config.num_kv_heads, config.head_size)
        self._qkv_width = (config.num_heads + 2 * config.num_kv_heads) * config.head_size
        self._cache = self._new_cache(kernels.activation_dtype).normal_()

    def __iter__(self) -> Iterator[KernelCase]:
        yield from self._attention_cases()
        yield from self._pointwise_cases()
        yield from self._sampling_cases()
        yield from self._lora_cases()

    def _attention_cases(self) -> Iterator[KernelCase]:
        length = self._length
        many = self._sequences
        few = max(many // 32, 1)
        # Both decode batches read the same number of keys.
        for count in many, few:
            context = many * length // count
            case = self.attention(f"decode attention, {count} x {context}", 1, [context] * count)
            yield replace(case, goal=_DECODE_GOAL)
        for cache_name, dtype in ("int8", torch.int8), ("FP8", torch.float8_e4m3fn):
            cache = self._new_cache(dtype)
            name = f"decode attention, {many} x {length}, {cache_name} cache"
            yield replace(self.attention(name, 1, [length] * many, cache), sdpa=None)
        ragged = [many * length // 2] + [length // 2] * (many - 1)
        yield self.attention(f"decode attention, one of {ragged[0]} in {many}", 1, ragged)
        yield self.attention(f"prefill attention, {few} x {length}", length, [length] * few)
        yield self.attention(f"prefill attention, {few * length}", few * length, [few * length])
        chunk = length // 16
        prompt = 4 * few * length
        yield self.attention(f"prefill attention, the last {chunk} of {prompt}", chunk, [prompt])

    def attention(
        self, name: str, new_tokens: int, lengths: list[int], cache: Tensor | None = None
    ) -> KernelCase:
        """Returns attention for the last `new_tokens` of sequences that have these lengths."""
        heads = self._heads
        cache = self._cache if cache is None else cache
        batch = self._batch(new_tokens, lengths)
        qkv = self._random(new_tokens * len(lengths), self._qkv_width)
        params = AttentionParams(scale=heads.size**-0.5)
        call = partial(self._kernels.attention, qkv, heads, params, cache, batch)
        has_equal_lengths = len(set(lengths)) == 1
        sdpa = self._sdpa(len(lengths), new_tokens, lengths[0]) if has_equal_lengths else None
        if new_tokens == 1:
            token_bytes = self._kernels.cache_bytes_per_token(heads, cache.dtype)
            return KernelCase(name, call, num_bytes=sum(lengths) * token_bytes, sdpa=sdpa)
        # Each pair of a query and a key takes two multiply-adds in each dimension of each head.
        pairs = sum(new_tokens * (2 * length - new_tokens + 1) // 2 for length in lengths)
        return KernelCase(name, call, operations=4 * pairs * heads.query * heads.size, sdpa=sdpa)

    def _sdpa(self, count: int, new_tokens: int, length: int) -> Callable[[], Tensor]:
        heads = self._heads
        query = self._random(count, heads.query, new_tokens, heads.size)
        key, value = self._random(2, count, heads.kv, length, heads.size)
        attend = partial(functional.scaled_dot_product_attention, query, key, value)
        if new_tokens in (1, length):
            return partial(attend, is_causal=new_tokens > 1, enable_gqa=True)
        return partial(attend, causal_lower_right(new_tokens, length), enable_gqa=True)

    def _pointwise_cases(self) -> Iterator[KernelCase]:
        kernels = self._kernels
        config = self._config
        heads = self._heads
        count = max(self._sequences // 4, 1)
        batch = self._batch(self._length, [self._length] * count)
        tokens = count * self._length

        call: Callable[[], object]
        qkv = self._random(tokens, self._qkv_width)
        rotations = self._random(self._length, heads.size).float()
        norms = (NormParams(self._random(heads.size).float(), 1e-6),) * 2
        call = partial(kernels.rope_and_cache, qkv, heads, norms, rotations, self._cache, batch)
        yield KernelCase("QK-norm + RoPE + cache write", call, 2 * qkv.nbytes)

        update = self._random(tokens, config.hidden_size)
        residual = update.float()
        call = partial(kernels.add_rms_norm, update, residual, NormParams(update[0].float(), 1e-6))
        yield KernelCase("residual + RMSNorm", call, 2 * (update.nbytes + residual.nbytes))

        gate_up = self._random(tokens, 2 * config.intermediate_size)
        call = partial(kernels.act_and_mul, gate_up, "silu")
        yield KernelCase("gated activation", call, gate_up.nbytes * 3 // 2)

    def _sampling_cases(self) -> Iterator[KernelCase]:
        """Random logits are flatter than a model's, which is the worst case for top-p."""
        filters = {"no filter": (0, 1), "top-p": (0, 0.9), "top-k and top-p": (20, 0.95)}
        for rows in self._sequences, 1:
            logits = self._random(rows, self._config.vocab_size)
            ones = torch.ones(rows, device=logits.device)
            for name, (top_k, top_p) in filters.items():
                metadata = SamplingMetadata(
                    temperature=ones * 0.6,
                    top_p=ones * top_p,
                    min_p=ones * 0,
                    top_k=ones.int() * top_k,
                    vocab_size=ones.int() * self._config.vocab_size,
                    rng_keys=torch.arange(rows, device=logits.device) * 7919,
                )
                call = partial(self._kernels.sample, logits, metadata, ones.int())
                yield KernelCase(f"sampling, {name}, batch {rows}", call, logits.nbytes)

    def _lora_cases(self) -> Iterator[KernelCase]:
        input_size = self._config.hidden_size
        output_size = self._config.intermediate_size
        # The kernel needs each factor's width padded to a multiple of 16.
        down = self._random(_LORA_SLOTS, _LORA_RANK, 16 * math.ceil(input_size / 16))
        up = self._random(_LORA_SLOTS, _LORA_RANK, 16 * math.ceil(output_size / 16))
        weights = LoraWeights(down, up, self._ints([_LORA_RANK] * _LORA_SLOTS), output_size)
        for name, tokens_per_adapter in ("prompts", self._length), ("decoding", 1):
            slots = self._ints(torch.arange(_LORA_SLOTS).repeat_interleave(tokens_per_adapter))
            inputs = self._random(len(slots), input_size)
            outputs = self._random(len(slots), output_size)
            call = partial(self._kernels.add_lora, inputs, weights, slots, outputs, 0)
            num_bytes = inputs.nbytes + 2 * outputs.nbytes + down.nbytes + up.nbytes
            yield KernelCase(f"LoRA, {_LORA_SLOTS} adapters, {name}", call, num_bytes)

    def _new_cache(self, dtype: torch.dtype) -> Tensor:
        num_blocks = self._sequences * self._length // _BLOCK_SIZE
        block_bytes = _BLOCK_SIZE * self._kernels.cache_bytes_per_token(self._heads, dtype)
        shape = num_blocks, block_bytes // dtype.itemsize
        return torch.zeros(shape, dtype=dtype, device=self._kernels.device)

    def _batch(self, new_tokens: int, lengths: list[int]) -> Batch:
        """Returns a batch whose sequences have blocks scattered over the cache."""
        block_counts = [math.ceil(length / _BLOCK_SIZE) for length in lengths]
        blocks = torch.randperm(len(self._cache)).int()[: sum(block_counts)]
        tables = torch.nn.utils.rnn.pad_sequence(list(blocks.split(block_counts)), batch_first=True)
        rows = torch.arange(len(lengths)).repeat_interleave(new_tokens)
        positions = torch.cat([torch.arange(length - new_tokens, length) for length in lengths])
        slots = tables[rows, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
        return Batch(
            token_ids=self._ints([0] * len(rows)),
            positions=self._ints(positions),
            rope_rows=self._ints(positions),
            adapter_slots=self._ints([-1] * len(rows)),
            slot_mapping=self._ints(slots),
            query_starts=self._ints(list(accumulate([new_tokens] * len(lengths), initial=0))),
            seq_lens=self._ints(lengths),
            table_rows=self._ints(list(range(len(lengths)))),
            block_tables=self._ints(tables),
            block_size=_BLOCK_SIZE,
            max_query_len=new_tokens,
        )

    def _ints(self, values: list[int] | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self._kernels.device, torch.int32)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._kernels.activation_dtype, device=self._kernels.device)


def describe(kernels: TritonKernels, case: KernelCase, bandwidth: float, repeats: int) -> str:
    seconds = seconds_per_call(kernels, case.call, repeats)
    if case.operations:
        return f"{seconds * 1e6:8.0f} us, {case.operations / seconds / 1e12:.0f} TFLOP/s"
    share = case.num_bytes / seconds / bandwidth
    goal = verdict(share, case.goal, ".0%")
    return f"{seconds * 1e6:8.0f} us, {share:.0%} of the bandwidth{goal}"


def report(
    kernels: TritonKernels, cases: Iterable[KernelCase], bandwidth: float, repeats: int = 10
) -> None:
    print(f"{'copy':46} {bandwidth / 1e9:8.0f} GB/s")
    with FailureCollector() as failures:
        for case in cases:
            with failures.attempt(case.name):
                print(f"{case.name:46} {describe(kernels, case, bandwidth, repeats)}")
            if case.sdpa:
                with failures.attempt(f"SDPA for {case.name}"):
                    seconds = seconds_per_call(kernels, case.sdpa, repeats)
                    print(f"{'  SDPA':46} {seconds * 1e6:8.0f} us")


def full_size_cases(kernels: TritonKernels) -> KernelCases:
    return KernelCases(kernels, model_config(CONFIGS / "qwen3-0.6b"))


def main() -> None:
    kernels = TritonKernels(torch.device("cuda"), torch.bfloat16)
    report(kernels, full_size_cases(kernels), copy_bandwidth(kernels))


if __name__ == "__main__":
    main()
