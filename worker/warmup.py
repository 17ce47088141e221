"""Times a model's steps, so that the scheduler can tell where drafts pay."""

import math
import time

import torch

from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepTimings
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.sampling.sampler import Sampler
from nanoserve.worker.step_inputs import StepInputs

_SMALL_REPEATS = 5
_LARGE_REPEATS = 3


@torch.inference_mode()
def measure_step_cost(loaded: LoadedModel, may_replay: bool) -> StepTimings:
    """The steps go through `Forward`, so they are padded, replayed or eager just as in serving."""
    kernels = loaded.kernels
    is_gpu = kernels.device.type != "cpu"
    many = 512 if is_gpu else 32  # tokens; enough for arithmetic to outweigh reading the weights
    limits = Capabilities(
        max_num_seqs=many,
        max_num_batched_tokens=many,
        max_drafts=many,
        max_seq_len=2,
        block_size=loaded.block_size,
    )
    loaded.allocate_cache(1)
    inputs = StepInputs(limits, 0, kernels.device, 0)
    forward = Forward(loaded, inputs, may_replay)
    sampler = Sampler(kernels, loaded.model.vocabulary.logits, None)

    def seconds(plan: Plan, in_flight: int = 1) -> float:
        """For one step, if the host waits for the device after every `in_flight` steps."""
        start = time.perf_counter()
        for _ in range(in_flight):
            step, hidden = forward(plan)
            if loaded.parts.group.is_last_stage:
                sampler.draw(plan, step, sampler.logits(step, hidden))
        if is_gpu:
            torch.cuda.synchronize(kernels.device)
        return (time.perf_counter() - start) / in_flight

    def with_a_draft_each(num_sequences: int) -> Plan:
        plan = inputs.filler_plan([2] * num_sequences)
        plan.draft_counts.extend([1] * num_sequences)
        return plan

    # While a GPU runs a plain step, the host launches the next. A step with drafts runs alone.
    plain_plan = inputs.filler_plan([1])
    plain = min(seconds(plain_plan, 8 if is_gpu else 1) for _ in range(_SMALL_REPEATS))
    small = min(seconds(with_a_draft_each(1)) for _ in range(_SMALL_REPEATS))
    large = min(seconds(with_a_draft_each(many // 2)) for _ in range(_LARGE_REPEATS))
    kernels.drop_captures()

    # The scheduler's model is hypot(read_seconds, tokens * token_seconds) + stall_seconds. The
    # stall is the time that the device is idle around a step with drafts, waiting for the host.
    per_token = math.sqrt(max(large**2 - small**2, 0)) / many
    stall = max(small - math.hypot(plain, 2 * per_token), 0)
    return StepTimings(read_seconds=plain, token_seconds=per_token, stall_seconds=stall)
