"""Starts a server with a tiny model and a few keys, and watches its services' memory."""

import asyncio
import json
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tokenizers

from benchmarks.support.cluster import Cluster

CONTEXT = 8192
NUM_SLOTS = 256  # the default of max_num_seqs
POLITE_KEY = "polite-key"
NOISY_KEY = "noisy-key"
HEAVY_KEY = "heavy-key"  # the only one whose weight is not 1
HEAVY_WEIGHT = 3
METERED_KEY = "metered-key"  # the only one that has a rate

_KEYS = {
    "polite": {"key": POLITE_KEY},
    "noisy": {"key": NOISY_KEY},
    "heavy": {"key": HEAVY_KEY, "weight": HEAVY_WEIGHT},
    "metered": {"key": METERED_KEY, "tokens_per_minute": 20_000},
}
# The cache's pages become resident as they are used, so a large cache would look like growth.
_NUM_BLOCKS = 8192  # 32 MiB, for 16 full contexts
_SECONDS_BETWEEN_SAMPLES = 0.05
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Setup:
    """How a server differs from the usual one."""

    template_start: str = ""  # Jinja that runs before the usual chat template
    max_open_files: int | None = None
    hidden_size: int = 128


@contextmanager
def serve(setup: Setup) -> Iterator[Cluster]:
    """All the settings but those of the model, the keys and the KV cache are the defaults."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_model(folder, setup.template_start + _CHAT_TEMPLATE, setup.hidden_size)
        (folder / "keys").write_text(json.dumps(_KEYS))
        keys = "--keys-file", folder / "keys"
        python = _python_with(setup.max_open_files, folder)
        flags = "--load-format", "dummy", "--num-kvcache-blocks", _NUM_BLOCKS, *keys
        with Cluster(folder, *flags, python=python) as cluster:
            yield cluster


def port_of(cluster: Cluster) -> int:
    return int(cluster.url.rpartition(":")[2])


class ServiceWatch:
    """Adds up what the supervisor and all its descendants use."""

    def __init__(self, cluster: Cluster) -> None:
        self._supervisor = cluster.process
        self.peak_memory = self.memory()

    def memory(self) -> int:
        """The resident sets include the blocks of the KV cache that have been used."""
        return int(self._total(lambda process: process.memory_info().rss))

    def cpu_seconds(self) -> float:
        return self._total(lambda process: process.cpu_times().user + process.cpu_times().system)

    async def run(self) -> None:
        """Keeps `peak_memory` up to date. It samples on a thread, to delay no polite request."""
        while True:
            self.peak_memory = max(self.peak_memory, await asyncio.to_thread(self.memory))
            await asyncio.sleep(_SECONDS_BETWEEN_SAMPLES)

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self._supervisor, *self._supervisor.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += read(process)
        return total


def _save_model(folder: Path, chat_template: str, hidden_size: int) -> None:
    """Each byte is a token. So are runs of up to 128 "=", as real vocabularies have long tokens."""
    runs = ["=" * 2**power for power in range(8)]
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *runs[1:]]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [(run, run) for run in runs[:-1]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": "</s>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "head_dim": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "max_position_embeddings": CONTEXT,
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id("</s>"),
    }
    (folder / "config.json").write_text(json.dumps(config))


def _python_with(max_open_files: int | None, folder: Path) -> str:
    """Returns a command that runs this Python under the limit, which is the hard limit too."""
    if max_open_files is None:
        return sys.executable
    script = folder / "python"
    python = shlex.quote(sys.executable)
    script.write_text(f'#!/bin/sh\nulimit -n {max_open_files}\nexec {python} "$@"\n')
    script.chmod(0o700)
    return str(script)
