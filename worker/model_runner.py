"""Runs the scheduler's plans on one rank. `ModelRunner.launch` is a whole step."""

from collections.abc import Callable

import torch
from torch import Tensor

from nanoserve.common.config.settings import Settings
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.protos.worker_pb2 import Plan, StepResult
from nanoserve.worker import warmup
from nanoserve.worker.device import devices, memory
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.device.placement import RankPlacement, log_placement
from nanoserve.worker.device.transfers import PendingResult, StepOutput
from nanoserve.worker.device.usage import Stopwatch
from nanoserve.worker.distributed.rank_group import Collectives, RankGroup
from nanoserve.worker.drafter import Drafter, with_draft_tokens
from nanoserve.worker.encoder_inputs import EncoderInputs
from nanoserve.worker.forward import Forward, can_replay
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.lora_content import ReadAdapterPiece
from nanoserve.worker.models.families.bert import EncoderConfig
from nanoserve.worker.output_stage import OutputStage
from nanoserve.worker.pooler import Pooler
from nanoserve.worker.protocol.capabilities import describe_rank, log_implementation
from nanoserve.worker.protocol.plan_check import check_plan
from nanoserve.worker.sampling.grammar_compiler import GrammarCompiler
from nanoserve.worker.sampling.logits_processor import LogitsProcessor
from nanoserve.worker.sampling.sampler import Sampler
from nanoserve.worker.step_inputs import StepInputs, StepTensors


class ModelRunner:
    """Holds one rank's model and KV cache, and turns plans into sampled tokens or pooled vectors.

    The weights are loaded once. Each epoch begins with `start`, runs its steps through `launch`,
    and ends with `stop`.
    """

    @devices.reporting_out_of_memory()
    def __init__(
        self, settings: Settings, group: RankGroup, placement: RankPlacement | None = None
    ) -> None:
        self._settings = settings
        self._group = group
        loaded = LoadedModel(settings, group, placement)
        self._loaded = loaded
        self._draft_model = loaded.load_draft(settings) if group.rank == 0 else None
        self.device = loaded.kernels.device
        self.collectives = _choose_collectives(settings, loaded)

        # Rank 0 sends the serialized TextAssets, which the scheduler passes on to the routers.
        self.text_assets = b""
        if loaded.text_assets and group.rank == 0:
            self.text_assets = loaded.text_assets.SerializeToString(deterministic=True)
        self.capabilities = describe_rank(
            settings, loaded, self._draft_model, self.collectives, self.text_assets
        )

        self._processor: LogitsProcessor | None = None
        self._grammar_compiler: GrammarCompiler | None = None
        if loaded.text_assets and group.is_sampler and not loaded.pooling_head:
            self._grammar_compiler = GrammarCompiler(loaded.text_assets)
        self._size_cache()
        if group.rank == 0:
            log_implementation(self.capabilities)
        if self.device.type == "cpu":
            log_placement(settings, loaded.placement, isinstance(loaded.kernels, CpuKernels))

    @devices.reporting_out_of_memory()
    def start(
        self,
        num_blocks: int,
        check_epoch: Callable[[], object] = lambda: None,
        read_adapter_piece: ReadAdapterPiece | None = None,
    ) -> None:
        """Begins an epoch with an empty cache. All the ranks call it together, with the same size.

        `check_epoch` is called during the warm-up, and may raise to end it.
        """
        self._allocate(num_blocks, self._group.can_capture_all_reduce)
        if self._loaded.adapters:
            self._loaded.adapters.start_epoch(read_adapter_piece)
        if self._loaded.kernels.needs_warmup:
            warmup.warm_up(self._forward, self._output_stage, check_epoch)
            if self._drafter:
                warmup.warm_up(self._drafter.forward, self._drafter.sampler, check_epoch)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> PendingResult:
        """Runs one step. On a GPU, it returns while the step is still running."""
        check_plan(plan, self.capabilities, self._num_blocks, self._loaded.config.vocab_size)
        processor = self._processor
        if processor:
            processor.begin_step(plan)
        if not plan.slots:
            return self._answer_poll()
        adapter_failures = self._load_adapters(plan)
        stopwatch = Stopwatch(self.device) if plan.is_profiled else None
        if plan.blocks_to_zero:
            self._zero_blocks(plan)
        plan, draft_token_ids = self._propose_drafts(plan)
        step_tensors, hidden = self._forward(plan)
        output = self._compute_output(plan, step_tensors, hidden, stopwatch)
        result = StepResult(draft_token_ids=draft_token_ids, adapter_failures=adapter_failures)
        if processor:
            processor.end_step(plan, result)
        return PendingResult(output, result, stopwatch)

    def stop(self) -> None:
        """Ends an epoch. NCCL cannot leave a group while a CUDA graph holds its collectives."""
        self._loaded.kernels.drop_captures()
        if self._processor:
            self._processor.clear()

    def close(self) -> None:
        """Frees the model and the cache, and lets other processes have the GPU's memory."""
        self.stop()
        vars(self).clear()
        torch.cuda.empty_cache()

    # The parts of a step.

    def _answer_poll(self) -> PendingResult:
        ready_ids = self._processor.masker.wait_for_ready() if self._processor else ()
        no_tokens = torch.empty(0, dtype=torch.int32)
        return PendingResult(StepOutput(no_tokens), StepResult(ready_sequence_ids=ready_ids))

    def _load_adapters(self, plan: Plan) -> dict[int, str] | None:
        """Loads the LoRA adapters of new sequences, and returns an error for each that failed.

        The key is the sequence's row, `Admission.slot`, and not its adapter slot.
        """
        if not (self._loaded.adapters and plan.admissions):
            return None
        with one_torch_thread():
            return self._loaded.adapters.provide(plan.admissions)

    def _zero_blocks(self, plan: Plan) -> None:
        self._loaded.kv_cache.zero_blocks(plan.blocks_to_zero)
        if self._draft_model:
            self._draft_model.kv_cache.zero_blocks(plan.blocks_to_zero)

    def _propose_drafts(self, plan: Plan) -> tuple[Plan, list[int]]:
        """Returns the plan with the draft model's tokens filled in, and those tokens."""
        if not plan.draft_pass.slots:
            return plan, []
        if self._drafter:
            draft_token_ids = self._drafter.propose(plan)
        else:
            draft_token_ids = [0] * sum(plan.draft_counts)  # Rank 0's tokens overwrite these.
        if draft_token_ids and self._group.world_size > 1:
            draft_token_ids = self._share_from_rank_0(draft_token_ids)
        return with_draft_tokens(plan, draft_token_ids), draft_token_ids

    def _share_from_rank_0(self, token_ids: list[int]) -> list[int]:
        shared = torch.tensor(token_ids, dtype=torch.int32, device=self.device)
        self._group.receive_from_previous_stage(shared)
        self._group.broadcast(shared)
        self._group.send_to_next_stage(shared)
        return shared.tolist()

    def _compute_output(
        self, plan: Plan, step_tensors: StepTensors, hidden: Tensor, stopwatch: Stopwatch | None
    ) -> StepOutput:
        """Samples the step's tokens or pools its prompts, on the last pipeline stage."""
        if not self._group.is_last_stage:
            return StepOutput(step_tensors.sampled_token_ids[:0])

        output = self._output_stage(plan, step_tensors, hidden, stopwatch)
        # Without a pipeline, every rank keeps the tokens, so that the next step need not wait for
        # the scheduler. In a pipeline, the first stage gets them with a later plan instead.
        if output.token_ids.numel() and self._group.num_stages == 1:
            self._group.broadcast(output.token_ids)
            self._inputs.remember_sampled(step_tensors)
        if stopwatch:
            stopwatch.mark()
        return output

    # The KV cache, and the state that lives as long as it does.

    def _size_cache(self) -> None:
        """Completes the capabilities with the size of the cache that this rank can hold."""
        limits = self.capabilities
        budget = memory.measure_cache_budget(
            self._settings, self.device, self._run_largest_step, self._loaded.placement.node
        )
        size = memory.size_cache(self._settings, limits, budget)
        limits.num_blocks = size.num_blocks
        limits.max_seq_len = size.max_seq_len

    def _run_largest_step(self) -> int:
        """Runs the largest step without a cache. Returns the most graphs that `start` captures."""
        self._allocate(num_blocks=0, can_capture_all_reduce=True)
        warmup.run_largest_step(self._forward, self._output_stage, self.capabilities.max_drafts)
        num_graphs = warmup.count_graphs(self._forward)
        if self._drafter:
            num_graphs += warmup.count_graphs(self._drafter.forward)
        return num_graphs

    def _allocate(self, num_blocks: int, can_capture_all_reduce: bool) -> None:
        """Replaces the KV caches, and everything that refers to them or to a sequence."""
        loaded = self._loaded
        draft_model = self._draft_model
        self.stop()  # The captured steps point into the previous cache.
        self._num_blocks = num_blocks
        loaded.allocate_cache(num_blocks)
        if draft_model:
            draft_model.allocate_cache(num_blocks)

        rope = loaded.config.rope
        long_rotation_offset = min(rope.short_length, loaded.max_seq_len) if rope else 0
        self._inputs = StepInputs(
            self.capabilities,
            num_blocks,
            self.device,
            long_rotation_offset,
            _encoder_inputs(loaded),
        )
        replays = can_replay(loaded, self._settings, can_capture_all_reduce)
        self._forward = Forward(loaded, self._inputs, replays)

        self._drafter: Drafter | None = None
        if draft_model:
            draft_replays = can_replay(draft_model, self._settings)
            self._drafter = Drafter(draft_model, self._inputs, draft_replays)

        if self._grammar_compiler:
            compiler = self._grammar_compiler
            self._processor = LogitsProcessor(self.capabilities, compiler, loaded.kernels)
        self._output_stage = self._new_output_stage()

    def _new_output_stage(self) -> OutputStage:
        loaded = self._loaded
        if loaded.pooling_head:
            return Pooler(loaded.pooling_head, gives_results=self._group.is_sampler)
        return Sampler(loaded, self._processor)


def _encoder_inputs(loaded: LoadedModel) -> EncoderInputs | None:
    config = loaded.config
    if not isinstance(config, EncoderConfig):
        return None
    assert loaded.text_assets is not None
    has_token_types = loaded.text_assets.pooling.has_token_types and config.num_token_types > 1
    return EncoderInputs(config.padding_id, has_token_types)


def _choose_collectives(settings: Settings, loaded: LoadedModel) -> Collectives:
    kernels = loaded.kernels
    own_gpu = devices.own_gpu(settings, kernels.device)
    cpu_kernels = kernels if isinstance(kernels, CpuKernels) else None
    return Collectives(own_gpu, cpu_kernels, rendezvous_seconds=2 * settings.heartbeat_timeout)
