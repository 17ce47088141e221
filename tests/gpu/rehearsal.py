"""A rehearsal runs the GPU tests without a GPU, at their full size and in bfloat16.

Each method of TritonKernels runs as it would on an H100, but its launches only record the kernel
variants that they would compile. The reference kernels then fill in the results. So a rehearsal
says nothing about the Triton kernels. It shows that the tests themselves work, and what they will
launch. To turn it on, set GPU_REHEARSAL to the file that the variants should be written to.
"""

from dataclasses import replace

import torch

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.layer_types import ClampedSwiGLU
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.quantized import dequantize
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.kernels.reference.experts import clamped_swiglu, mix_experts
from nanoserve.worker import loaded_model
from nanoserve.worker.device import backends
from tests.gpu.variants import CHIPS, record_variants

REFERENCE = ReferenceKernels()


def as_reference_matrix(matrix):
    if isinstance(matrix, FusedMatrix):
        return FusedMatrix(tuple(map(as_reference_matrix, matrix.segments)))
    return getattr(matrix, "dequantized", matrix)


class ReferenceResults:
    """Fills in the results of the TritonKernels method of each name, with the reference kernels.

    Each function takes what that method returned, and then that method's arguments.
    """

    @staticmethod
    def pack(matrix, weight, bias=None, is_compute_bound=False):
        if not torch.is_tensor(weight):  # The reference cannot read the GPU's layout.
            vars(matrix)["dequantized"] = REFERENCE.pack(dequantize(weight), bias)

    @staticmethod
    def embed(out, token_ids, table, *arguments):
        out.copy_(REFERENCE.embed(token_ids, as_reference_matrix(table), *arguments))

    @staticmethod
    def add_embeddings(_, *arguments):
        REFERENCE.add_embeddings(*arguments)

    @staticmethod
    def linear(out, x, weight, gate=None, activation=None):
        reference_weight = as_reference_matrix(weight)
        if reference_weight is not weight or activation:
            out.copy_(REFERENCE.linear(x.float(), reference_weight, gate, activation))

    @staticmethod
    def stack_experts(weights, gate_ups, downs):
        matrices = (list(map(as_reference_matrix, each)) for each in (gate_ups, downs))
        vars(weights)["reference"] = REFERENCE.stack_experts(*matrices)

    @staticmethod
    def route(routing, logits, params):
        for out, result in zip(routing, REFERENCE.route(logits, params), strict=True):
            out.copy_(result)

    @staticmethod
    def experts(out, x, weights, *arguments, **keywords):
        out.copy_(mix_experts(REFERENCE, x.float(), weights.reference, *arguments, **keywords))

    @staticmethod
    def add_lora(_, x, weight, slots, out, first_column):
        total = out.float()
        REFERENCE.add_lora(x.float(), weight, slots, total, first_column)
        out.copy_(total)

    @staticmethod
    def add_rms_norm(out, update, residual, *arguments, **keywords):
        update = None if update is None else update.float()
        out.copy_(REFERENCE.add_rms_norm(update, residual.float(), *arguments, **keywords))

    @staticmethod
    def add_layer_norm(out, *arguments):
        out.copy_(REFERENCE.add_layer_norm(*arguments))

    @staticmethod
    def take_columns(out, x, columns):
        out.copy_(REFERENCE.take_columns(x.float(), columns))

    @staticmethod
    def apply_gate(out, x, gate, activation):
        out.copy_(REFERENCE.apply_gate(x.float(), gate.float(), activation))

    @staticmethod
    def soft_cap(_, logits, cap):
        capped = logits.float()
        REFERENCE.soft_cap(capped, cap)
        logits.copy_(capped)

    @staticmethod
    def act_and_mul(out, gate_up, activation):
        compute = clamped_swiglu if isinstance(activation, ClampedSwiGLU) else REFERENCE.act_and_mul
        out.copy_(compute(gate_up.float(), activation))

    @staticmethod
    def rope_and_cache(_, qkv, *arguments, **keywords):
        rotated = qkv.float()
        REFERENCE.rope_and_cache(rotated, *arguments, **keywords)
        qkv.copy_(rotated)

    @staticmethod
    def attention(out, qkv, heads, params, cache, batch):
        # The reference does not accept padding, so the empty sequences are cut off.
        count = int(batch.query_starts.diff().count_nonzero())
        real = replace(
            batch, query_starts=batch.query_starts[: count + 1], table_rows=batch.table_rows[:count]
        )
        results = REFERENCE.attention(qkv.float(), heads, params, cache, real)
        out.fill_(torch.nan)
        out[: len(results)] = results

    @staticmethod
    def encoder_attention(out, qkv, *arguments):
        out.copy_(REFERENCE.encoder_attention(qkv.float(), *arguments))

    @staticmethod
    def pool(out, *arguments):
        out.copy_(REFERENCE.pool(*arguments))

    @staticmethod
    def l2_normalize(out, x):
        out.copy_(REFERENCE.l2_normalize(x))

    @staticmethod
    def delta_net(out, *arguments):
        out.copy_(REFERENCE.delta_net(*arguments))

    @staticmethod
    def apply_token_bitmask(_, *arguments):
        REFERENCE.apply_token_bitmask(*arguments)

    @staticmethod
    def sample(_, *arguments):
        REFERENCE.sample(*arguments)


def with_results(launcher, fill_in):
    def run(kernels, *arguments, **keywords):
        out = launcher(kernels, *arguments, **keywords)
        fill_in(out, *arguments, **keywords)
        return out

    return run


def select_kernels(settings, device, dtype, placement):
    """Skips the checks that refuse settings which Triton's interpreter cannot run."""
    if settings.attention_backend == "auto":
        return backends.select_kernels(settings, device, dtype, placement)
    return backends._gpu_kernels(settings, device, dtype)


def capture(kernels, step):
    step()  # A real capture also runs the step once, which compiles its kernels.
    return step


def install(path):
    record_variants("sm_90", path)
    Chip.of = lambda device: CHIPS["sm_90"]
    loaded_model.select_kernels = select_kernels
    TritonKernels.capture = capture
    for name in vars(ReferenceResults):
        if name.startswith("_"):
            continue
        launcher = getattr(TritonKernels, name)
        setattr(TritonKernels, name, with_results(launcher, getattr(ReferenceResults, name)))
