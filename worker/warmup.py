"""The dummy steps that a rank runs before it serves.

`warm_up` compiles the kernels and captures the CUDA graphs. `run_largest_step` shows how much
memory a step needs. `measure_step_timings` tells the scheduler when draft tokens pay off.
"""

import math
import random
import time
from collections.abc import Callable

import torch

from nanoserve.kernels.batch import BatchShape
from nanoserve.kernels.interface import WARMUP_ROW_COUNTS
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepTimings
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.output_stage import OutputStage
from nanoserve.worker.sampling.sampler import Sampler
from nanoserve.worker.step_inputs import StepInputs

# A timed step needs about this many tokens before arithmetic outweighs reading the weights.
_LARGE_STEP_TOKENS_ON_CPU = 32
_LARGE_STEP_TOKENS_ON_GPU = 512
_SMALL_STEP_REPEATS = 5
_LARGE_STEP_REPEATS = 3
_OVERLAPPED_GPU_STEPS = 8
_MIN_LARGE_STEP_RATIO = 1.2


@torch.inference_mode()
def warm_up(forward: Forward, output_stage: OutputStage, check_epoch: Callable[[], object]) -> None:
    """Compiles a model's kernels, and captures every shape. All the ranks call it together.

    That can take minutes, so `check_epoch` is called between shapes, and may raise to end it.
    """
    for shape, has_adapters in _graphs_to_capture(forward):
        check_epoch()
        forward.capture(shape, has_adapters)
    for tokens in _token_counts_to_compile(forward.inputs.largest_shape.tokens):
        shape = BatchShape(sequences=1, tokens=tokens)
        if forward.replay_shape(shape) is None:
            check_epoch()
            forward.run_dummy(shape)

    step_tensors, hidden = forward(forward.inputs.dummy_plan([1]))
    if forward.loaded.parts.group.is_last_stage:
        output_stage.compile_kernels(step_tensors, hidden)


def _token_counts_to_compile(max_tokens: int) -> list[int]:
    """Lists sizes of step that reach every choice of kernels.

    Experts choose theirs by the number of tokens for each expert, so the sizes must go on beyond
    WARMUP_ROW_COUNTS. Each of their choices covers at least a fourfold range.
    """
    counts = list(WARMUP_ROW_COUNTS)
    while counts[-1] < max_tokens:
        counts.append(4 * counts[-1])
    return sorted({min(count, max_tokens) for count in counts})


def count_graphs(forward: Forward) -> int:
    """Counts the graphs that `warm_up` captures."""
    return len(_graphs_to_capture(forward))


def _graphs_to_capture(forward: Forward) -> list[tuple[BatchShape, bool]]:
    """Lists each graph's shape, and whether it applies adapters."""
    largest = forward.inputs.largest_shape
    decode_shapes = [BatchShape(size, size) for size in range(1, largest.sequences + 1)]
    prefill_shapes = [BatchShape(1, size) for size in range(2, largest.tokens + 1)]
    padded_shapes = set()
    for shape in decode_shapes + prefill_shapes:
        padded_shape = forward.replay_shape(shape)
        if padded_shape is not None:
            padded_shapes.add(padded_shape)

    graphs = []
    # The largest graphs come first, so that the others fit in the memory that those allocate.
    for shape in sorted(padded_shapes, key=lambda shape: (-shape.tokens, shape.sequences)):
        if forward.supports_adapters:
            graphs.append((shape, True))
        graphs.append((shape, False))
    return graphs


@torch.inference_mode()
def run_largest_step(forward: Forward, output_stage: OutputStage, max_drafts: int) -> None:
    """Allocates as much as any step will, so that the caller can read the peak memory."""
    largest = forward.inputs.largest_shape
    hidden = forward.run_dummy(largest)
    if forward.loaded.parts.group.is_last_stage:
        output_stage.allocate_most(hidden[: largest.sequences], max_drafts)


@torch.inference_mode()
def measure_step_timings(loaded: LoadedModel, can_replay: bool) -> StepTimings:
    """Times three kinds of step, and fits the scheduler's model of a step's time to them.

    That model is hypot(read_seconds, tokens * token_seconds) + stall_seconds. The stall is the time
    for which the device waits for the host around a step with draft tokens.
    """
    is_gpu = loaded.kernels.device.type != "cpu"
    large_tokens = _LARGE_STEP_TOKENS_ON_GPU if is_gpu else _LARGE_STEP_TOKENS_ON_CPU
    timer = _DummyStepTimer(loaded, can_replay, large_tokens)
    plain_plan = timer.plain_plan()
    small_plan = timer.plan_with_drafts(num_sequences=1)
    large_plan = timer.plan_with_drafts(num_sequences=large_tokens // 2)

    # While a GPU runs a plain step, the host launches the next. A step with drafts runs alone.
    steps_per_sync = _OVERLAPPED_GPU_STEPS if is_gpu else 1
    plain_seconds = timer.best_seconds(plain_plan, _SMALL_STEP_REPEATS, steps_per_sync)
    small_seconds = timer.best_seconds(small_plan, _SMALL_STEP_REPEATS)
    large_seconds = timer.best_seconds(large_plan, _LARGE_STEP_REPEATS)
    loaded.kernels.drop_captures()

    # Noise can make the large step seem no slower, and drafts would then seem free for good.
    large_seconds = max(large_seconds, _MIN_LARGE_STEP_RATIO * small_seconds)
    token_seconds = math.sqrt(large_seconds**2 - small_seconds**2) / large_tokens
    small_seconds_without_stall = math.hypot(plain_seconds, 2 * token_seconds)
    return StepTimings(
        read_seconds=plain_seconds,
        token_seconds=token_seconds,
        stall_seconds=max(small_seconds - small_seconds_without_stall, 0),
    )


class _DummyStepTimer:
    """Times dummy steps through a Forward, so they are padded and replayed as in serving."""

    def __init__(self, loaded: LoadedModel, can_replay: bool, max_tokens: int) -> None:
        limits = Capabilities(
            max_num_seqs=max_tokens,
            max_num_batched_tokens=max_tokens,
            max_drafts=max_tokens,
            max_seq_len=2,
            block_size=loaded.block_size,
            cache_groups=loaded.kv_cache.groups,
        )
        self._device = loaded.kernels.device
        self._is_last_stage = loaded.parts.group.is_last_stage
        loaded.allocate_cache(0)  # Dummy steps use only the padding block.
        self._inputs = StepInputs(limits, num_blocks=0, device=self._device, long_rotation_offset=0)
        self._forward = Forward(loaded, self._inputs, can_replay)
        self._sampler = Sampler(loaded)
        self._vocab_size = loaded.config.vocab_size
        self._random = random.Random(0)

    def plain_plan(self) -> Plan:
        """Plans a decode step of one sequence."""
        return self._inputs.dummy_plan([1])

    def plan_with_drafts(self, num_sequences: int) -> Plan:
        """Plans a step in which each sequence has one real token and one draft token."""
        plan = self._inputs.dummy_plan([2] * num_sequences)
        plan.draft_counts.extend([1] * num_sequences)
        # Equal tokens would all go to the same experts, and make drafts look cheap.
        plan.token_ids[:] = self._random.choices(range(self._vocab_size), k=2 * num_sequences)
        return plan

    def best_seconds(self, plan: Plan, repeats: int, steps_per_sync: int = 1) -> float:
        """Returns the shortest time for a step. The host waits after `steps_per_sync` steps."""
        best = math.inf
        for _ in range(repeats):
            start = time.perf_counter()
            for _ in range(steps_per_sync):
                self._launch(plan)
            if self._device.type != "cpu":
                torch.cuda.synchronize(self._device)
            best = min(best, (time.perf_counter() - start) / steps_per_sync)
        return best

    def _launch(self, plan: Plan) -> None:
        step_tensors, hidden = self._forward(plan)
        if self._is_last_stage:
            logits = self._sampler.compute_logits(step_tensors, hidden)
            self._sampler.sample(plan, step_tensors, logits)
