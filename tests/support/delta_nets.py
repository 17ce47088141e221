"""Builds gated delta net layers, and runs steps of them on any back end."""

from dataclasses import replace
from typing import NamedTuple

import torch

from nanoserve.kernels.batch import NO_STATE, StateBatch
from nanoserve.kernels.delta_net_sizes import delta_net_state_rows
from nanoserve.kernels.layer_types import DeltaNetParams, LayerStates, NormParams
from tests.support.batches import (
    ceil_div,
    ints,
    make_batch,
    pad_batch,
    shuffled_tables,
    strided_blocks,
    to_device,
)


class Scan(NamedTuple):
    """The tokens of one sequence in one step."""

    sequence: int
    start: int
    end: int
    source: int
    targets: dict  # Maps a number of the sequence's tokens to the state that is stored after them.


def random_delta_net(key_heads, value_heads, key_size, value_size, conv_width=4):
    """Some heads forget within a few tokens, and others remember hundreds."""
    channels = 2 * key_heads * key_size + value_heads * value_size
    return DeltaNetParams(
        key_heads,
        value_heads,
        key_size,
        value_size,
        conv_weight=torch.randn(conv_width, channels) / 2,
        decay_rates=torch.logspace(-2.5, 0, value_heads),
        decay_bias=torch.randn(value_heads),
        norm=NormParams(torch.rand(value_size) + 0.5, 1e-3),
    )


def random_tokens(params, *seq_lens):
    """Returns the input of `delta_net` for each sequence."""
    width = params.channels + params.value_heads * (params.value_size + 2)
    return [torch.randn(seq_len, width) for seq_len in seq_lens]


def in_chunks(seq_lens, chunk):
    """Returns steps that advance each sequence by `chunk` tokens, in the state of its own index."""
    steps = []
    for start in range(0, max(seq_lens), chunk):
        ends = {row: min(start + chunk, n) for row, n in enumerate(seq_lens) if start < n}
        sources = {row: row if start else NO_STATE for row in ends}
        steps.append([Scan(row, start, end, sources[row], {end: row}) for row, end in ends.items()])
    return steps


class DeltaNetLayer:
    """A layer on one back end, with a pool of states that starts as NaN.

    The states' blocks are shuffled and have gaps, and other layers' rows lie around this one's.
    """

    def __init__(self, kernels, params, num_states, rows_per_block=7, first_row=10, gap=192):
        device = kernels.device
        self.kernels = kernels
        self.params = replace(to_device(params, device), norm=to_device(params.norm, device))
        sizes = params.key_heads, params.value_heads, params.key_size, params.value_size
        self.num_rows = delta_net_state_rows(*sizes, len(params.conv_weight))
        table_rows = ceil_div(first_row + self.num_rows + 1, rows_per_block) * rows_per_block
        self.tables = shuffled_tables([table_rows] * num_states, rows_per_block)
        block_bytes = 4 * rows_per_block * params.value_size
        blocks = strided_blocks(self.tables.numel(), block_bytes, torch.float32, gap, device)
        pool = blocks.fill_(torch.nan).unflatten(1, (rows_per_block, -1))
        self.states = LayerStates(pool, first_row)

    def make_batch(self, scans, padding=(0, 0)):
        """`padding` is a number of empty sequences, and one of tokens without a sequence."""
        chunks = [(0, scan.start, scan.end) for scan in scans]
        batch = make_batch(chunks, shuffled_tables([max(scan.end for scan in scans)], 16), 16)
        targets = [
            scan.targets.get(position + 1, NO_STATE)
            for scan in scans
            for position in range(scan.start, scan.end)
        ]
        states = StateBatch(ints(scan.source for scan in scans), ints(targets), self.tables)
        batch = pad_batch(replace(batch, states=states), *padding)
        states = StateBatch(*(tensor.to(self.kernels.device) for tensor in batch.states))
        return replace(to_device(batch, self.kernels.device), states=states)

    def run(self, tokens, steps, padding=(0, 0), dtype=torch.float32):
        """Runs each step, which is a list of Scan. Returns all the results, by sequence."""
        results = [[] for _ in tokens]
        for scans in steps:
            chunks = [tokens[scan.sequence][scan.start : scan.end] for scan in scans]
            filler = torch.full((padding[1], tokens[0].shape[1]), torch.nan)
            x = torch.cat([*chunks, filler]).to(self.kernels.device, dtype)
            batch = self.make_batch(scans, padding)
            out = self.kernels.delta_net(x, self.params, self.states, batch)
            chunk_results = out.split([*map(len, chunks), len(filler)])
            for scan, result in zip(scans, chunk_results, strict=False):
                results[scan.sequence].append(result.to("cpu", torch.float32, copy=True))
        return torch.cat([result for sequence in results for result in sequence])

    def state(self, index):
        """Returns a state's matrices and then its convolution's tail, flat and without padding."""
        params = self.params
        size = params.value_heads * params.key_size * params.value_size
        size += params.conv_weight[1:].numel()
        return self._all_rows()[index, self.states.first_row :].flatten()[:size]

    def other_layers_are_untouched(self):
        rows = self._all_rows()
        before = rows[:, : self.states.first_row]
        after = rows[:, self.states.first_row + self.num_rows :]
        return bool(before.isnan().all() and after.isnan().all())

    def _all_rows(self):
        return self.states.pool.cpu()[self.tables].flatten(1, 2)
