"""Builds inputs for the kernels, and runs attention and sampling on any back end."""

import random
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch

from nanoserve.kernels.batch import NO_STATE, Batch, SamplingMetadata
from nanoserve.kernels.layer_types import AttentionParams
from nanoserve.kernels.matrices import LoraWeights
from nanoserve.kernels.quantized import Factor, QuantizedWeight, dequantize
from nanoserve.worker.models.rope_config import Rope
from nanoserve.worker.models.rotary import rotation_table
from nanoserve.worker.sampling_keys import SamplingKeys

SAMPLING_OPTIONS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.85, "min_p": 0.05},
]


def ceil_div(numerator, denominator):
    return -(-numerator // denominator)


def to_device(record, device):
    """Returns a copy of a dataclass with its tensors on `device`."""
    tensors = {name: value for name, value in vars(record).items() if torch.is_tensor(value)}
    return replace(record, **{name: tensor.to(device) for name, tensor in tensors.items()})


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def shuffled_tables(seq_lens, block_size):
    """Returns block tables with a row for each sequence, whose blocks are in random order."""
    width = ceil_div(max(seq_lens), block_size)
    num_blocks = width * len(seq_lens)
    block_ids = random.Random(0).sample(range(num_blocks), num_blocks)
    return ints(block_ids).view(len(seq_lens), width)


def strided_blocks(num_blocks, block_bytes, dtype, gap, device):
    """Returns zeros [num_blocks, elements], with at least `gap` bytes of NaN before each block."""
    if not gap:
        return torch.zeros(num_blocks, block_bytes // dtype.itemsize, dtype=dtype, device=device)
    start = ceil_div(gap, 64) * 64
    stride = start + ceil_div(block_bytes, 64) * 64
    memory = torch.full((num_blocks, stride), 0xFF, dtype=torch.uint8, device=device)
    return memory[:, start : start + block_bytes].zero_().view(dtype)


def new_cache(kernels, num_blocks, block_size, heads, dtype, gap=192):
    """Returns an empty KV cache. `gap` is the bytes that other layers take between its blocks."""
    block_bytes = block_size * kernels.cache_bytes_per_token(heads, dtype)
    return strided_blocks(num_blocks, block_bytes, dtype, gap, kernels.device)


def make_batch(chunks, tables, block_size):
    """Each of `chunks` is a sequence's (row of `tables`, first position, end position)."""
    positions = []
    slots = []
    for row, start, end in chunks:
        table = tables[row].tolist()
        for position in range(start, end):
            positions.append(position)
            slots.append(table[position // block_size] * block_size + position % block_size)
    query_lens = [end - start for _, start, end in chunks]
    return Batch(
        token_ids=ints([0] * len(positions)),
        positions=ints(positions),
        rope_rows=ints(positions),
        adapter_slots=ints([-1] * len(positions)),
        slot_mapping=ints(slots),
        query_starts=ints(accumulate(query_lens, initial=0)),
        seq_lens=ints(end for _, _, end in chunks),
        max_query_len=max(query_lens),
        table_rows=ints(row for row, _, _ in chunks),
        block_tables=tables,
        block_size=block_size,
    )


def pad_batch(batch, sequences, tokens):
    """Appends that many empty sequences, and that many tokens that belong to no sequence."""

    def extended(tensor, count, value=0):
        return torch.cat([tensor, ints([value] * count)])

    num_real_tokens = len(batch.positions)
    states = batch.states and batch.states._replace(
        sources=extended(batch.states.sources, sequences, NO_STATE),
        targets=extended(batch.states.targets, tokens, NO_STATE),
    )
    return replace(
        batch,
        states=states,
        token_ids=extended(batch.token_ids, tokens),
        positions=extended(batch.positions, tokens),
        rope_rows=extended(batch.rope_rows, tokens),
        adapter_slots=extended(batch.adapter_slots, tokens),
        slot_mapping=extended(batch.slot_mapping, tokens),
        query_starts=extended(batch.query_starts, sequences, num_real_tokens),
        seq_lens=extended(batch.seq_lens, sequences),
        table_rows=extended(batch.table_rows, sequences),
        max_query_len=1 if batch.max_query_len == 1 else num_real_tokens + tokens,
    )


def make_sampling_metadata(rng_keys, vocab_size, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    """Returns a row for each key. All the rows have the same options."""

    def column(value, dtype):
        return torch.full((len(rng_keys),), value, dtype=dtype)

    return SamplingMetadata(
        temperature=column(temperature, torch.float32),
        top_p=column(top_p, torch.float32),
        min_p=column(min_p, torch.float32),
        top_k=column(top_k, torch.int32),
        vocab_size=column(vocab_size, torch.int32),
        rng_keys=torch.as_tensor(rng_keys),
    )


def attention_params(heads, **options):
    """Returns causal attention at the usual scale, except where `options` say otherwise."""
    return AttentionParams(**{"scale": heads.size**-0.5, **options})


def attend(
    kernels,
    qkv,
    heads,
    dtype,
    steps,
    block_size=16,
    norms=None,
    cache=None,
    shared=(),
    rope=None,
    value_norm=None,
    freed_byte=None,
    **options,
):
    """Runs RoPE, the cache write and attention for each step. Returns all results, by sequence.

    `qkv` has a tensor for each sequence, and `dtype` is the cache's. Each step is a list of
    (sequence, first position, end position). `shared` says, for each sequence, how many of its
    first tokens are in the blocks of sequence 0, as after a prefix cache hit. With a `freed_byte`,
    the table entries behind the window point at a block that is filled with it. `options` are
    fields of AttentionParams.
    """
    params = to_device(attention_params(heads, **options), kernels.device)
    seq_lens = [len(sequence) for sequence in qkv]
    tables = shuffled_tables(seq_lens, block_size)
    for table, num_shared_tokens in zip(tables, shared, strict=False):
        num_shared_blocks = num_shared_tokens // block_size
        table[:num_shared_blocks] = tables[0, :num_shared_blocks]
    if cache is None:
        cache = new_cache(kernels, tables.numel() + 1, block_size, heads, dtype)
    if freed_byte is not None:
        cache[-1].view(torch.uint8).fill_(freed_byte)
    rope_table = rotation_table(rope or Rope("default", 1e4, {}), heads.size, max(seq_lens))
    rope_table = rope_table.to(kernels.device)
    if norms is not None:
        norms = tuple(to_device(norm, kernels.device) for norm in norms)
    if value_norm is not None:
        value_norm = to_device(value_norm, kernels.device)

    results = [[] for _ in qkv]
    for chunks in steps:
        if freed_byte is not None:
            for row, start, _ in chunks:
                tables[row, : max(start + 1 - params.window, 0) // block_size] = len(cache) - 1
        batch = to_device(make_batch(chunks, tables, block_size), kernels.device)
        tokens = torch.cat([qkv[row][start:end] for row, start, end in chunks]).to(kernels.device)
        kernels.rope_and_cache(tokens, heads, norms, rope_table, cache, batch, value_norm)
        out = kernels.attention(tokens, heads, params, cache, batch)
        chunk_results = out.split(batch.query_starts.diff().tolist())
        for (row, _, _), result in zip(chunks, chunk_results, strict=True):
            results[row].append(result.to("cpu", torch.float32, copy=True))
    return torch.cat([result for sequence in results for result in sequence])


def whole_sequences(lengths, device="cpu"):
    """The part of a Batch that `encoder_attention` reads."""
    starts = ints([0, *accumulate(lengths)]).to(device)
    return SimpleNamespace(query_starts=starts, max_query_len=max(lengths))


def random_qkv(heads, *seq_lens):
    width = (heads.query + 2 * heads.kv) * heads.size
    return [torch.randn(seq_len, width) for seq_len in seq_lens]


def lora_case(inputs, outputs, dtype, slots=(2, -1, 0, 1, *[2] * 5, 0)):
    """Returns x, the weights of three adapters, each row's slot, and an `out` with spare columns.

    The weights hold NaN wherever a kernel must not read.
    """
    lora_ranks = [3, 0, 19]

    def stacked_matrices(size):
        tensor = torch.full((3, 48, ceil_div(size, 16) * 16), torch.nan)
        for slot, lora_rank in enumerate(lora_ranks):
            tensor[slot, : ceil_div(lora_rank, 16) * 16] = 0
            tensor[slot, :lora_rank, :size] = torch.randn(lora_rank, size) / 8
        return tensor.to(dtype)

    down = stacked_matrices(inputs)
    up = stacked_matrices(outputs)
    weight = LoraWeights(down, up, ints(lora_ranks), outputs)
    x = torch.randn(len(slots), inputs)
    out = torch.randn(len(slots), outputs + 9)
    return x, weight, ints(slots), out


def lossless_activations(rows, inputs):
    """Returns activations that every back end quantizes to int8 without loss."""
    # Each group of 32 peaks at 127, and no pair of neighbours adds up to more. So every back end,
    # AVX2 included, finds the power of two below as the group's scale.
    x = torch.randint(-63, 64, (rows, inputs)).float()
    x[0] = 63
    x[-1] = -63
    x[:, ::32] = 127
    x[:, 1::32] = 0
    scales = 2.0 ** torch.randint(-9, -4, (rows, ceil_div(inputs, 32)))
    return x * scales.repeat_interleave(32, dim=1)[:, :inputs]


def int8_case(outputs, inputs, group_size, rows):
    """Returns a weight, a bias, activations that quantize without loss, and their exact product."""
    values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    values[0] = 127
    values[-1] = -128
    scale = Factor(torch.rand(outputs, ceil_div(inputs, group_size)) / 128, group_size)
    weight = QuantizedWeight(values, 8, (scale,))
    x = lossless_activations(rows, inputs)
    bias = torch.randint(-4, 5, (outputs,)).float()
    product = x.double() @ dequantize(weight).double().T + bias
    return weight, bias, x, product.float()


def sample(kernels, logits, seeds=None, positions=None, vocab_size=None, **options):
    """Samples a token from each row. A row's seed and position default to its index."""
    row_indices = np.arange(len(logits))
    seeds = row_indices if seeds is None else seeds
    positions = row_indices if positions is None else positions
    rng_keys = SamplingKeys(seeds, np.ones_like(seeds)).after(positions)
    metadata = make_sampling_metadata(rng_keys, vocab_size or logits.shape[1], **options)
    # No kernel writes -7, so a row that was skipped shows.
    out = torch.full((len(logits),), -7, dtype=torch.int32, device=kernels.device)
    kernels.sample(logits.to(kernels.device, copy=True), to_device(metadata, kernels.device), out)
    return out.tolist()


def attention_variants(heads):
    """Returns options of `attend` that use each part of AttentionParams, alone and together."""
    generator = torch.Generator().manual_seed(0)
    sinks = 2 + 3 * torch.randn(heads.query, generator=generator)
    position_bias = torch.randn(heads.query, 2 * 37 + 1, generator=generator)
    everything = {"scale": 0.3, "softcap": 2.0, "sinks": sinks, "position_bias": position_bias}
    return {
        "scale": {"scale": 0.3},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": sinks},
        "position bias": {"position_bias": position_bias},
        "whole": {"causal": False},
        "window on both sides": {"causal": False, "window": 40},
        "everything, causal": {**everything, "window": 100},
        "everything, whole": {**everything, "causal": False},
    }
