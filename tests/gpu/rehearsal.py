"""Lets the GPU's tests run without one, at their full size and in bfloat16.

Every launcher runs as it would for an H100, and notes the variants that it would compile. The
results then come from the reference kernels. So a rehearsal says nothing about Triton's kernels: it
shows that the tests themselves work, and what they will launch. GPU_REHEARSAL names the file for
the variants, and turns it on.
"""

from dataclasses import replace

import torch

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.worker import loaded_model
from nanoserve.worker.device import backends
from tests.gpu.variants import CHIPS, note_variants

REFERENCE = ReferenceKernels()


def as_reference_cache(cache):
    if cache.dtype == torch.int8:  # only the reference reads it, so any layout will do
        return cache.view(-1, 2, *cache.shape[2:])
    return cache.transpose(0, 1)


class Results:
    """Each method takes what the launcher returned, and then the launcher's arguments."""

    @staticmethod
    def embed(out, *arguments):
        out.copy_(REFERENCE.embed(*arguments))

    @staticmethod
    def linear(out, x, weight):
        if weight.scales is not None:
            out.copy_(REFERENCE.linear(x.float(), weight))

    @staticmethod
    def add_lora(_, x, weight, slots, out, first):
        REFERENCE.add_lora(x.float(), weight, slots, total := out.float(), first)
        out.copy_(total)

    @staticmethod
    def add_rms_norm(out, update, residual, norm):
        out.copy_(REFERENCE.add_rms_norm(update, residual.float(), norm))

    @staticmethod
    def gated(out, gate_up, activation):
        out.copy_(REFERENCE.gated(gate_up.float(), activation))

    @staticmethod
    def rotate_and_cache(_, qkv, heads, norms, rotations, cache, batch):
        rotated = qkv.float()
        REFERENCE.rotate_and_cache(
            rotated, heads, norms, rotations, as_reference_cache(cache), batch
        )
        qkv.copy_(rotated)

    @staticmethod
    def attention(out, qkv, heads, cache, batch):
        count = int(batch.query_starts.diff().count_nonzero())
        real = replace(
            batch, query_starts=batch.query_starts[: count + 1], table_rows=batch.table_rows[:count]
        )
        results = REFERENCE.attention(qkv.float(), heads, as_reference_cache(cache), real)
        out.fill_(torch.nan)[: len(results)] = results

    @staticmethod
    def mask(_, *arguments):
        REFERENCE.mask(*arguments)

    @staticmethod
    def sample(_, *arguments):
        REFERENCE.sample(*arguments)


def with_results(launcher, fill_in):
    def run(kernels, *arguments, **keywords):
        out = launcher(kernels, *arguments, **keywords)
        fill_in(out, *arguments, **keywords)
        return out

    return run


def select_kernels(settings, device, dtype):
    """Without the refusals that guard the interpreter."""
    if settings.attention_backend == "auto":
        return backends.select_kernels(settings, device, dtype)
    return backends._gpu_kernels(settings, device, dtype)


def capture(kernels, step):
    step()  # as a real capture does, which compiles what the step needs
    return step


def install(path):
    note_variants("sm_90", path)
    Chip.of = lambda device: CHIPS["sm_90"]
    loaded_model.select_kernels = select_kernels
    TritonKernels.capture = capture
    for name in (name for name in vars(Results) if not name.startswith("_")):
        launcher = getattr(TritonKernels, name)
        setattr(TritonKernels, name, with_results(launcher, getattr(Results, name)))
