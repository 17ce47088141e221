"""Measures the cache of models with recurrent layers or sliding windows, on dummy weights."""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support.models import CONFIGS, raw_model_config
from nanoserve import LLM, RequestOutput, SamplingParams
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.common.config.settings import Settings
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.scheduler import Scheduler
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner

_SYSTEM_TOKENS = 300
_LONG_SYSTEM_TOKENS = 2000
# The shortest and the longest of each part of a turn.
_QUESTION_TOKENS = 20, 80
_REASONING_TOKENS = 40, 120
_ANSWER_TOKENS = 40, 160
# A chat template's tokens after a question, and those with which it opens the reasoning.
_TURN_HEADER = [11, 12, 13, 14, 15]
_REASONING_OPENING = [16, 17]
# These sizes make the weights small, and do not change what a layer caches.
_SMALL_WEIGHTS = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}


def run_chats(llm: LLM, num_chats: int, num_turns: int, has_reasoning: bool) -> list[RequestOutput]:
    """Runs chats side by side. As real templates do, each turn leaves out earlier reasoning."""
    rng = random.Random(has_reasoning)
    histories = [_random_tokens(rng, _SYSTEM_TOKENS) for _ in range(num_chats)]
    opening = _REASONING_OPENING if has_reasoning else []
    completions = []
    for _ in range(num_turns):
        answer_lengths = []
        params = []
        for history in histories:
            history += _random_tokens(rng, rng.randint(*_QUESTION_TOKENS)) + _TURN_HEADER
            answer_lengths.append(rng.randint(*_ANSWER_TOKENS))
            reasoning_length = rng.randint(*_REASONING_TOKENS) if has_reasoning else 0
            max_tokens = reasoning_length + answer_lengths[-1]
            params.append(SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0))
        replies = llm.generate([each + opening for each in histories], params, use_tqdm=False)
        for history, reply, length in zip(histories, replies, answer_lengths, strict=True):
            history += reply.token_ids[-length:]
        completions += replies
    return completions


def run_system_prompt(llm: LLM, num_requests: int, is_together: bool) -> list[RequestOutput]:
    """Sends requests that share only a long system prompt, all at once or one after another."""
    rng = random.Random(2 + is_together)
    system = _random_tokens(rng, _LONG_SYSTEM_TOKENS)
    lengths = [rng.randint(*_QUESTION_TOKENS) for _ in range(num_requests)]
    prompts = [system + _random_tokens(rng, length) for length in lengths]
    params = SamplingParams(max_tokens=1)
    if is_together:
        return llm.generate(prompts, params, use_tqdm=False)
    return [llm.generate(prompt, params, use_tqdm=False)[0] for prompt in prompts]


def report_cached_shares(model: str, num_chats: int, num_turns: int, num_requests: int) -> None:
    with LLM(model, load_format="dummy", speculative_model="none") as llm:
        shares = {
            "chat": _cached_share(run_chats(llm, num_chats, num_turns, has_reasoning=False)),
            "chat that drops reasoning": _cached_share(run_chats(llm, num_chats, num_turns, True)),
            "system prompt, at once": _cached_share(run_system_prompt(llm, num_requests, True)),
            "system prompt, in turn": _cached_share(run_system_prompt(llm, num_requests, False)),
        }
    for case, share in shares.items():
        print(f"{Path(model).name}, {case}: {share:.1%} of the prompts' tokens cached", flush=True)


def count_sequences(limits: Capabilities, length: int) -> int:
    """Runs the scheduler until its pool is full. Returns how many prompts of `length` it holds."""
    scheduler = Scheduler(limits)
    for number in range(limits.max_num_seqs):
        prompt = [number] * length
        submission = Submission(
            id=number, token_ids=prompt, num_prompt_tokens=length, max_length=limits.max_seq_len
        )
        scheduler.add(None, submission, now=0)
    while True:
        num_decoding = sum(sequence.num_committed >= length for sequence in scheduler.running)
        step = scheduler.plan()
        assert step is not None
        if scheduler.num_preemptions or all(chunk.is_decode for chunk in step.chunks):
            return num_decoding
        scheduler.commit(step, StepResult(token_ids=[0] * sum(step.plan.should_sample)))


def report_capacity(model: str, length: int, cache_gib: float) -> None:
    """A real worker lays out the cache. Its steps are not run, as only the blocks count."""
    with tempfile.TemporaryDirectory() as folder:
        config = raw_model_config(model) | _SMALL_WEIGHTS
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = Settings(
            model=folder,
            load_format="dummy",
            speculative_model="none",
            max_seq_len=2 * length,
            max_num_seqs=256,
            max_num_batched_tokens=8192,
        )
        limits = ModelRunner(settings, RankGroup()).capabilities

    cache_bytes = int(cache_gib * 2**30)
    limits.num_blocks = cache_bytes // limits.block_bytes
    with_groups = count_sequences(limits, length)
    del limits.cache_groups[:]
    limits.cache_groups.append(FULL_ATTENTION)
    limits.num_blocks = cache_bytes // (limits.kv_bytes_per_token * limits.block_size)
    with_one_table = count_sequences(limits, length)
    print(
        f"{Path(model).name}: {cache_gib:g} GiB hold {with_groups} sequences of {length:,} tokens,"
        f" {with_groups / with_one_table:.1f} times the {with_one_table} without freed windows"
    )


def _random_tokens(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(100, 10_000), k=length)


def _cached_share(completions: Sequence[RequestOutput]) -> float:
    usages = [each.usage for each in completions if each.usage]
    return sum(each.cached_tokens for each in usages) / sum(each.prompt_tokens for each in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = [str(CONFIGS / "qwen3.5-0.8b"), str(CONFIGS / "qwen3-0.6b")]
    parser.add_argument("--chat-models", nargs="*", default=shapes, metavar="MODEL")
    parser.add_argument("--chats", type=int, default=4)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--requests", type=int, default=16, help="those with one system prompt")
    parser.add_argument("--window-model", default=str(CONFIGS / "gemma3-4b"))
    parser.add_argument("--length", type=int, default=16_384, help="of the window model's prompts")
    parser.add_argument("--cache-gib", type=float, default=64)
    arguments = parser.parse_args()
    report_capacity(arguments.window_model, arguments.length, arguments.cache_gib)
    for model in arguments.chat_models:
        report_cached_shares(model, arguments.chats, arguments.turns, arguments.requests)


if __name__ == "__main__":
    main()
