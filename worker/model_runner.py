"""One rank's model and KV cache: plans in, drawn tokens out."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, text_assets_digest
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device import devices
from nanoserve.worker.device.memory import size_cache
from nanoserve.worker.device.stopwatch import Stopwatch
from nanoserve.worker.device.transfers import PendingResult
from nanoserve.worker.distributed.rank_group import Collectives, RankGroup
from nanoserve.worker.drafter import Drafter
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.protocol.capabilities import describe
from nanoserve.worker.protocol.plan_check import check_plan
from nanoserve.worker.sampling.grammars import Grammars
from nanoserve.worker.sampling.logits_processor import Shaper
from nanoserve.worker.sampling.sampler import SCORED_AT_ONCE, SCRATCH_BYTES_PER_LOGIT, Sampler
from nanoserve.worker.step_inputs import StepInputs

_SPARE_GRAMMARS = 64  # kept compiled, beyond those that running sequences may need

log = logging.getLogger(__name__)


class ModelRunner:
    """Loads the model once. `start` and `stop` bound each epoch, and `launch` runs its steps."""

    @devices.naming_lack_of_memory()
    def __init__(self, settings: Settings, group: RankGroup) -> None:
        self._loaded = loaded = LoadedModel(settings, group)
        self._draft = loaded.load_draft(settings) if group.rank == 0 else None
        self._group, self._kernels, self.device = group, loaded.kernels, loaded.kernels.device
        self._is_eager = settings.enforce_eager
        own_gpu = devices.own_gpu(settings, self.device)
        cpu_kernels = loaded.kernels if isinstance(loaded.kernels, CpuKernels) else None
        self.collectives = Collectives(own_gpu, cpu_kernels, 2 * settings.heartbeat_timeout)
        self.capabilities = limits = describe(settings, loaded, self._draft, self.collectives)
        self.text_assets = b""  # serialized, on rank 0
        if loaded.text_assets and group.rank == 0:
            self.text_assets = loaded.text_assets.SerializeToString(deterministic=True)
            limits.text_assets_digest = text_assets_digest(self.text_assets)
        self._grammars = None
        if loaded.text_assets and group.is_sampler:
            self._grammars = Grammars(loaded.text_assets, limits.max_num_seqs + _SPARE_GRAMMARS)
        room = devices.measure_room(settings, self.device, self._run_largest_step)
        sizes = limits.block_size, limits.kv_bytes_per_token
        limits.num_blocks, limits.max_seq_len = size_cache(loaded.config, settings, *sizes, room)
        if limits.max_seq_len < loaded.max_seq_len:
            log.warning(
                "the context is cut from %d to %d tokens, which is what the KV cache holds; "
                "for more, raise num_kvcache_blocks or set kv_cache_dtype to int8",
                loaded.max_seq_len,
                limits.max_seq_len,
            )

    @devices.naming_lack_of_memory()
    def start(self, num_blocks: int, check_epoch: Callable[[], object] = lambda: None) -> None:
        """Begins with an empty cache. All the ranks call it together, with one size.

        `check_epoch` may raise to cut the warm-up short.
        """
        self._allocate(num_blocks, self._group.can_capture_all_reduce and not self._is_eager)
        if self._loaded.adapters:
            self._loaded.adapters.forget()
        if self._kernels.compiles:
            sampler = self._sampler if self._group.is_last_stage else None
            self._warm_up(self._forward, sampler, check_epoch)
            if self._drafter:
                self._warm_up(self._drafter.forward, self._drafter.sampler, check_epoch)

    def stop(self) -> None:
        """Ends an epoch. NCCL cannot leave a group while a CUDA graph holds its collectives."""
        self._kernels.drop_captures()

    def close(self) -> None:
        """Gives the memory back, also to other processes."""
        self.stop()
        vars(self).clear()
        torch.cuda.empty_cache()

    def launch(self, plan: Plan) -> PendingResult:
        check_plan(plan, self.capabilities, self._num_blocks, self._loaded.config.vocab_size)
        failures = None
        if self._loaded.adapters and plan.admissions:
            with devices.one_torch_thread():
                failures = self._loaded.adapters.provide(plan.admissions)
        stopwatch = Stopwatch(self.device) if plan.is_profiled else None
        plan, guesses = self._with_guesses(plan) if plan.draft_pass.slots else (plan, [])
        return PendingResult(*self._run(plan, stopwatch), stopwatch, failures, guesses)

    @torch.inference_mode()
    def _with_guesses(self, plan: Plan) -> tuple[Plan, list[int]]:
        own = self._drafter.guess(plan) if self._drafter else [0] * sum(plan.draft_counts)
        if own and self._group.tp_size * self._group.num_stages > 1:
            shared = torch.tensor(own, dtype=torch.int32, device=self.device)
            self._group.receive_from_previous_stage(shared)
            self._group.broadcast(shared)
            self._group.send_to_next_stage(shared)
            own = shared.tolist()
        filled, guesses = Plan(), iter(own)
        filled.CopyFrom(plan)
        filled.token_ids[:] = [
            next(guesses) if each == DRAFT_TOKEN else each for each in plan.token_ids
        ]
        return filled, own

    @torch.inference_mode()
    def _run(
        self, plan: Plan, stopwatch: Stopwatch | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        step, hidden = self._forward(plan)
        if not self._group.is_last_stage:
            return step.drawn[:0], [], []
        prompt_logprobs = self._sampler.score_prompts(plan, hidden)
        logits = self._sampler.logits(step, hidden)
        if stopwatch:
            stopwatch.mark()
        sample_logprobs = self._sampler.draw(plan, step, logits)
        # In a pipeline, the tokens come back with a plan instead.
        if len(step.drawn) and self._group.is_first_stage:
            self._group.broadcast(step.drawn)
            self._inputs.remember(step)
        if stopwatch:
            stopwatch.mark()
        return step.drawn, prompt_logprobs, sample_logprobs

    def _allocate(self, num_blocks: int, may_replay: bool) -> None:
        loaded, limits = self._loaded, self.capabilities
        self.stop()  # the captured steps point into the last cache
        for each in filter(None, (loaded, self._draft)):
            each.allocate_cache(num_blocks + 1)
        rope = loaded.config.rope
        first_long_rotation = min(rope.short_length, loaded.max_seq_len) if rope else 0
        self._inputs = StepInputs(limits, num_blocks, self.device, first_long_rotation)
        self._forward = Forward(loaded, self._inputs, may_replay)
        self._drafter = self._draft and Drafter(self._draft, self._inputs, not self._is_eager)
        shaper = Shaper(limits, self._grammars, self._kernels) if self._grammars else None
        self._sampler = Sampler(self._kernels, loaded.model.vocabulary.logits, shaper)
        self._num_blocks = num_blocks

    @torch.inference_mode()
    def _warm_up(
        self, forward: Forward, sampler: Sampler | None, check_epoch: Callable[[], object]
    ) -> None:
        forward.warm_up(check_epoch)
        step, hidden = forward(self._inputs.filler_plan([1]))
        if sampler:
            sampler.warm_up(step, hidden)

    @torch.inference_mode()
    def _run_largest_step(self) -> int:
        """Runs it eagerly, and returns the number of graphs that `start` will capture at most."""
        self._allocate(num_blocks=0, may_replay=not self._is_eager)
        largest = self._inputs.largest
        hidden = self._forward.run_fillers(largest)
        if self._group.is_last_stage:
            self._loaded.model.vocabulary.logits(hidden[: largest.sequences])
            rows = max(largest.sequences, SCORED_AT_ONCE) + self.capabilities.max_drafts
            scratch = rows, self._loaded.config.vocab_size, SCRATCH_BYTES_PER_LOGIT
            torch.empty(scratch, dtype=torch.uint8, device=self.device)
        forwards = [self._forward, self._drafter.forward] if self._drafter else [self._forward]
        return sum(len(forward.captured_kinds()) for forward in forwards)
