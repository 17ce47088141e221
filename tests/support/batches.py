"""Inputs for kernels, and ways to run them on any back end."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from nanoserve.kernels.int8 import Int8Weight, as_float
from nanoserve.kernels.interface import Batch, LoraWeights, SamplingMetadata
from nanoserve.worker.models.config import Rope
from nanoserve.worker.models.rotary import rotation_table
from nanoserve.worker.step_inputs import sampling_keys

OPTIONS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.85, "min_p": 0.05},
]


def moved(record, device):
    return replace(
        record, **{k: v.to(device) for k, v in vars(record).items() if torch.is_tensor(v)}
    )


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def shuffled_tables(lengths, block_size):
    """A row of scattered blocks for each length."""
    width = -(-max(lengths) // block_size)
    blocks = random.Random(0).sample(range(width * len(lengths)), width * len(lengths))
    return ints(blocks).view(len(lengths), width)


def make_batch(chunks, tables, block_size):
    """`chunks` holds (table row, first position, end position)."""
    tokens = [(row, position) for row, start, end in chunks for position in range(start, end)]
    return Batch(
        token_ids=ints([0] * len(tokens)),
        positions=ints(position for _, position in tokens),
        rotation_rows=ints(position for _, position in tokens),
        adapter_slots=ints([-1] * len(tokens)),
        slot_mapping=ints(
            tables[r, p // block_size] * block_size + p % block_size for r, p in tokens
        ),
        query_starts=ints(accumulate((end - start for _, start, end in chunks), initial=0)),
        lengths=ints(end for _, _, end in chunks),
        max_query_len=max(end - start for _, start, end in chunks),
        table_rows=ints(row for row, _, _ in chunks),
        block_tables=tables,
        block_size=block_size,
    )


def padded(batch, sequences, tokens):
    """With that many more empty sequences, and tokens of no sequence."""

    def grown(name, count, value):
        return torch.cat([getattr(batch, name), ints([value] * count)])

    per_token = "token_ids", "positions", "rotation_rows", "adapter_slots", "slot_mapping"
    return replace(
        batch,
        **{name: grown(name, tokens, 0) for name in per_token},
        query_starts=grown("query_starts", sequences, len(batch.positions)),
        lengths=grown("lengths", sequences, 0),
        table_rows=grown("table_rows", sequences, 0),
        max_query_len=1 if batch.max_query_len == 1 else len(batch.positions) + tokens,
    )


def make_draws(keys, vocab_size, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    def column(value, dtype):
        return torch.full((len(keys),), value, dtype=dtype)

    return SamplingMetadata(
        temperature=column(temperature, torch.float32),
        top_p=column(top_p, torch.float32),
        min_p=column(min_p, torch.float32),
        top_k=column(top_k, torch.int32),
        vocab_size=column(vocab_size, torch.int32),
        rng_keys=torch.as_tensor(keys),
    )


def attend(
    kernels, qkv, heads, dtype, steps, block_size=16, norms=None, cache=None, shared=(), rope=None
):
    """Runs `steps`, each a list of (sequence, start, end), and gathers each sequence's results.

    `shared` says how many of its first tokens each sequence has in the first one's blocks.
    """
    tables = shuffled_tables([len(each) for each in qkv], block_size)
    for table, count in zip(tables, shared, strict=False):
        table[: count // block_size] = tables[0, : count // block_size]
    if cache is None:
        [cache] = kernels.new_cache(1, tables.numel() * block_size, heads, dtype)
    rotations = rotation_table(rope or Rope("default", 1e4, {}), heads.size, max(map(len, qkv)))
    rotations = rotations.to(kernels.device)
    norms = norms and tuple(moved(norm, kernels.device) for norm in norms)
    results = [[] for _ in qkv]
    for chunks in steps:
        batch = moved(make_batch(chunks, tables, block_size), kernels.device)
        tokens = torch.cat([qkv[row][start:end] for row, start, end in chunks]).to(kernels.device)
        kernels.rotate_and_cache(tokens, heads, norms, rotations, cache, batch)
        out = kernels.attention(tokens, heads, cache, batch)
        for (row, _, _), part in zip(
            chunks, out.split(batch.query_starts.diff().tolist()), strict=True
        ):
            results[row].append(part.to("cpu", torch.float32, copy=True))
    return torch.cat([part for parts in results for part in parts])


def random_qkv(heads, *lengths):
    return [torch.randn(length, (heads.query + 2 * heads.kv) * heads.size) for length in lengths]


def lora_case(inputs, outputs, dtype, slots=(2, -1, 0, 1, *[2] * 5, 0)):
    """Rows of three adapters and of none, with NaN wherever a kernel must not read."""
    ranks = [3, 0, 19]

    def factor(size):
        tensor = torch.full((3, 48, -(-size // 16) * 16), torch.nan)
        for slot, rank in enumerate(ranks):
            tensor[slot, : -(-rank // 16) * 16] = 0
            tensor[slot, :rank, :size] = torch.randn(rank, size) / 8
        return tensor.to(dtype)

    slots = ints(slots)
    weight = LoraWeights(factor(inputs), factor(outputs), ints(ranks), outputs)
    return torch.randn(len(slots), inputs), weight, slots, torch.randn(len(slots), outputs + 9)


def int8_case(outputs, inputs, span, rows):
    """A weight, a bias, activations that every back end rounds without loss, and their product."""
    values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    values[0], values[-1] = 127, -128
    weight = Int8Weight(values, torch.rand(outputs, -(-inputs // span)) / 128, span)
    x = torch.randint(-63, 64, (rows, inputs)).float()
    x[0], x[-1] = 63, -63
    x[:, ::32], x[:, 1::32] = 127, 0
    sizes = 2.0 ** torch.randint(-9, -4, (rows, -(-inputs // 32)))
    x *= sizes.repeat_interleave(32, dim=1)[:, :inputs]
    bias = torch.randint(-4, 5, (outputs,)).float()
    return weight, bias, x, (x.double() @ as_float(weight).double().T + bias).float()


def sample(kernels, logits, seeds=None, positions=None, vocab_size=None, **options):
    count = np.arange(len(logits))
    keys = sampling_keys(
        count if seeds is None else seeds, count if positions is None else positions
    )
    out = torch.full((len(logits),), -7, dtype=torch.int32, device=kernels.device)
    draws = moved(make_draws(keys, vocab_size or logits.shape[1], **options), kernels.device)
    kernels.sample(logits.to(kernels.device, copy=True), draws, out)
    return out.tolist()
