"""Compares the speed of embedding or reranking with sentence-transformers and ONNX Runtime.

Every engine gets the same texts of mixed length, and tokenizes them on the clock. Its results are
compared with those of sentence-transformers in float32.
"""

import argparse
import base64
import json
import math
import multiprocessing
import random
import statistics
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import psutil
from transformers import AutoTokenizer

from benchmarks.peers.encoders import (
    Encode,
    EncoderJob,
    Rows,
    fastest,
    onnx_runtime_setups,
    sentence_transformers_setups,
)
from benchmarks.support.cluster import Cluster
from benchmarks.support.limits import NUM_CORES
from benchmarks.support.models import raw_model_config
from benchmarks.support.summaries import median_and_range, ratio_and_interval
from benchmarks.support.targets import TIMEOUT_SECONDS
from benchmarks.support.turns import TimedCall, seconds_in_turns
from nanoserve import LLM

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_QUERY = "What happens when an exception is raised inside a finally clause?"
_WORDS = 5, 200  # The lengths of the texts are spread evenly on a logarithmic scale.
_NUM_NEIGHBOURS = 10

_ORACLE = "sentence-transformers, fp32"
_FP32_PEERS = _ORACLE, "ONNX Runtime, fp32"
_PRECISIONS = {"fp32": None, "int8": "int8"}  # with the value of `quantization`


class EncoderEngine(NamedTuple):
    """One side of the comparison, whose process is suspended while the others have their turns."""

    encode: Encode
    process: psutil.Process


def make_texts(source: Path | None, count: int) -> list[str]:
    """Cuts passages from a file, or from the prose of the language reference that Python ships."""
    if source:
        words = source.read_text().split()
    else:
        paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
        prose = [each for each in paragraphs if each[:1].isalpha() and each.endswith(".")]
        words = " ".join(dict.fromkeys(prose)).split()
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        length = round(math.exp(rng.uniform(*map(math.log, _WORDS))))
        start = rng.randrange(max(len(words) - length, 1))
        texts.append(" ".join(words[start : start + length]))
    return texts


def llm_setups(job: EncoderJob, quantization: str | None) -> dict[str, Encode]:
    llm = LLM(job.model, dtype="float32", quantization=quantization, num_threads=job.num_threads)

    def encode(texts: Sequence[str]) -> Rows:
        if job.query is None:
            return np.array(llm.embed(texts, use_tqdm=False, truncate=True), np.float32)
        ranking = llm.rerank(job.query, texts, use_tqdm=False, truncate=True)
        return np.array([[score] for _, score in sorted(ranking)], np.float32)

    return {"the default settings": encode}


def start_in_child(
    name: str, make_setups: Callable[[], Mapping[str, Encode]], texts: Sequence[str]
) -> EncoderEngine:
    """Forks a process that loads an engine and picks its best setup, and waits for that."""
    pipe, child_pipe = multiprocessing.Pipe()
    arguments = make_setups, texts, child_pipe
    child = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
    child.start()
    child_pipe.close()
    print(f"{name} runs with {pipe.recv()}", flush=True)

    def encode(texts: Sequence[str]) -> Rows:
        pipe.send(texts)
        rows: Rows = pipe.recv()
        return rows

    return EncoderEngine(encode, psutil.Process(child.pid))


def _serve(
    make_setups: Callable[[], Mapping[str, Encode]], texts: Sequence[str], pipe: Connection
) -> None:
    setup_name, encode = fastest(make_setups(), texts)
    pipe.send(setup_name)
    while True:
        pipe.send(encode(pipe.recv()))


@contextmanager
def start_server(job: EncoderJob, quantization: str | None) -> Iterator[EncoderEngine]:
    """All the texts go in one HTTP request. It asks for base64, as OpenAI's client does."""
    flags = ["--dtype", "float32", "--num-threads", job.num_threads]
    flags += ["--heartbeat-timeout", TIMEOUT_SECONDS, "--step-timeout", TIMEOUT_SECONDS]
    flags += ["--quantization", quantization] if quantization else []
    with Cluster(job.model, *flags) as cluster:

        def post(path: str, **fields: object) -> Any:
            body = json.dumps({**fields, "truncate": True}).encode()
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(cluster.url + path, body, headers)
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)

        def embed(texts: Sequence[str]) -> Rows:
            items = post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
            rows = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items]
            return np.array(rows)

        def rerank(texts: Sequence[str]) -> Rows:
            items = post("/v1/rerank", query=job.query, documents=texts)["results"]
            items.sort(key=lambda item: item["index"])
            return np.array([[item["relevance_score"]] for item in items], np.float32)

        yield EncoderEngine(embed if job.query is None else rerank, cluster.process)


def report_speeds(
    engines: Mapping[str, EncoderEngine], texts: Sequence[str], num_rounds: int
) -> None:
    calls = [
        TimedCall(engine.process, partial(engine.encode, texts)) for engine in engines.values()
    ]
    rounds = [seconds_in_turns(calls) for _ in range(num_rounds)]
    speeds = {name: [len(texts) / each[i] for each in rounds] for i, name in enumerate(engines)}
    best_peer = max(_FP32_PEERS, key=lambda name: statistics.geometric_mean(speeds[name]))
    print(f"Speed: median (range) of {num_rounds} round(s); ratio to {best_peer} (95% interval)")
    for name, values in speeds.items():
        ratio = ratio_and_interval(values, speeds[best_peer])
        print(f"  {name:28} {median_and_range(values)} texts/s; {ratio} times", flush=True)


def describe_error(rows: Rows, exact: Rows) -> str:
    """An embedding's neighbours are among the other texts. A reranker has one list of the best."""
    description = f"largest difference {np.abs(rows - exact).max():.7f}"
    if exact.shape[1] == 1:
        scores, exact_scores = rows.T, exact.T
    else:
        unit, exact_unit = _to_unit_length(rows), _to_unit_length(exact)
        cosines = (unit * exact_unit).sum(axis=1)
        description += f"; cosine mean {cosines.mean():.5f}, worst {cosines.min():.5f}"
        itself = 3 * np.eye(len(rows), dtype=np.float32)  # This puts a text last in its own list.
        scores, exact_scores = unit @ unit.T - itself, exact_unit @ exact_unit.T - itself
    best = np.argsort(-scores)[:, :_NUM_NEIGHBOURS]
    exact_best = np.argsort(-exact_scores)[:, :_NUM_NEIGHBOURS]
    agreement = (best[:, :, None] == exact_best[:, None, :]).any(axis=2).mean()
    return f"{description}; top-{_NUM_NEIGHBOURS} agreement {agreement:.1%}"


def _to_unit_length(rows: Rows) -> Rows:
    unit: Rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return unit


def describe_lengths(job: EncoderJob, texts: Sequence[str]) -> str:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    query = () if job.query is None else (job.query,)
    lengths = [len(tokenizer.encode(*query, text, verbose=False)) for text in texts]
    spread = median_and_range(lengths, ".0f")
    return f"{len(texts)} texts with {sum(lengths):,} tokens before truncation, median {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL, help="an embedding model or a reranker")
    parser.add_argument("--texts", type=int, default=512, help="how many a round has")
    parser.add_argument("--source", type=Path, help="a text file to cut them from")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--num-threads", type=int, default=NUM_CORES)
    parser.add_argument(
        "--servers",
        nargs="*",
        choices=_PRECISIONS,
        default=_PRECISIONS,
        help="the precisions that are also measured over HTTP",
    )
    arguments = parser.parse_args()
    [architecture] = raw_model_config(arguments.model)["architectures"]
    query = _QUERY if architecture.endswith("ForSequenceClassification") else None
    job = EncoderJob(arguments.model, query, arguments.num_threads)
    texts = make_texts(arguments.source, arguments.texts)

    setups = {_ORACLE: partial(sentence_transformers_setups, job)}
    for precision, quantization in _PRECISIONS.items():
        setups[f"ONNX Runtime, {precision}"] = partial(onnx_runtime_setups, job, bool(quantization))
        setups[f"nanoserve LLM, {precision}"] = partial(llm_setups, job, quantization)
    # The children are forked first, because a fork would lose any threads that had started here.
    engines = {name: start_in_child(name, make, texts) for name, make in setups.items()}
    with ExitStack() as stack:
        for precision in arguments.servers:
            server = start_server(job, _PRECISIONS[precision])
            engines[f"nanoserve server, {precision}"] = stack.enter_context(server)
        # This run also warms the engines up.
        results = {name: engine.encode(texts) for name, engine in engines.items()}
        print(f"{job.model}, {job.num_threads} thread(s): {describe_lengths(job, texts)}")
        report_speeds(engines, texts, arguments.rounds)
    exact = results.pop(_ORACLE)
    print(f"Error against {_ORACLE}")
    for name, rows in results.items():
        print(f"  {name:28} {describe_error(rows, exact)}")


if __name__ == "__main__":
    main()
