"""Runs an embedding model or a reranker on sentence-transformers and on ONNX Runtime.

Each peer can be set up in several ways, and `fastest` picks the best for the texts at hand.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Encoding, Tokenizer

Rows = NDArray[np.float32]  # [texts, size]: the embeddings, or a reranker's one score each
Encode = Callable[[Sequence[str]], Rows]

_BATCH_SIZES = 4, 8, 16, 32
_BATCH_TOKENS = 128, 256, 512, 1024  # with the padding
_TUNING_TEXTS = 32  # Each setup takes this many texts before the next has its turn.
# Each input of an exported model, and the attribute of an Encoding that fills it.
_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@dataclass(frozen=True)
class EncoderJob:
    """What every engine in the comparison is asked to run."""

    model: str
    query: str | None  # A reranker scores each text against this. It is None for embeddings.
    num_threads: int

    def inputs(self, texts: Sequence[str]) -> list[Any]:
        return [text if self.query is None else (self.query, text) for text in texts]

    def load(self, attention: str | None = None) -> Any:
        """Loads the model with sentence-transformers, in float32."""
        torch.set_num_threads(self.num_threads)
        model_class = SentenceTransformer if self.query is None else CrossEncoder
        options = {"dtype": torch.float32, "attn_implementation": attention}
        return model_class(self.model, device="cpu", model_kwargs=options).eval()


def fastest(setups: Mapping[str, Encode], texts: Sequence[str]) -> tuple[str, Encode]:
    """Times the setups in turns, and drops the slower half after each pass over half of the texts.

    One pass alone is noisy enough to pick a setup that is a fifth slower than the best.
    """
    ordered = sorted(texts, key=len)  # A turn's texts are as close in length as a batch's will be.
    turns = [ordered[i : i + _TUNING_TEXTS] for i in range(0, len(texts), _TUNING_TEXTS)]
    halves = cycle([turns[::2], turns[1::2] or turns])
    seconds = dict.fromkeys(setups, 0.0)
    for encode in setups.values():
        encode(ordered[-2:])
    while len(seconds) > 1:
        for turn, name in product(next(halves), seconds):
            start = time.perf_counter()
            setups[name](turn)
            seconds[name] += time.perf_counter() - start
        ranked = sorted(seconds.items(), key=lambda item: item[1])
        seconds = dict(ranked[: (len(ranked) + 1) // 2])
    [best] = seconds
    return best, setups[best]


def sentence_transformers_setups(job: EncoderJob) -> dict[str, Encode]:
    """The library sorts the texts by length itself."""
    model = job.load()
    method = model.encode if job.query is None else model.predict

    def encode(batch_size: int, texts: Sequence[str]) -> Rows:
        rows = method(job.inputs(texts), batch_size=batch_size, show_progress_bar=False)
        return np.reshape(rows, (len(texts), -1))

    return {f"batches of {size}": partial(encode, size) for size in _BATCH_SIZES}


def onnx_runtime_setups(job: EncoderJob, is_int8: bool) -> dict[str, Encode]:
    """The runtime optimizes any graph as it loads. Its separate optimizer also fuses attention."""
    model = job.load("eager")  # The optimizer recognizes only this form of attention.
    tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.num_threads
    config = model[0].auto_model.config
    shape = config.num_attention_heads, config.hidden_size
    setups: dict[str, Encode] = {}
    with TemporaryDirectory() as folder:
        exported = Path(folder, "exported.onnx")
        fused = Path(folder, "fused.onnx")
        _export(job, model, exported)
        optimize_model(str(exported), "bert", *shape).save_model_to_file(str(fused))
        for path in exported, fused:
            if is_int8:
                float_by_default = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantize_dynamic(path, path, per_channel=True, extra_options=float_by_default)
            session = onnxruntime.InferenceSession(path, options)
            runner = _OnnxRunner(job, session, tokenizer, model.tokenizer.pad_token_id)
            for tokens in _BATCH_TOKENS:
                name = f"the {path.stem} graph, batches of {tokens} tokens"
                setups[name] = partial(runner.encode, tokens)
    return setups


class _WholeModel(torch.nn.Module):
    """A model with its pooling or its classifier, as a function of tensors alone."""

    def __init__(self, model: Any, input_names: Sequence[str]) -> None:
        super().__init__()
        self._model = model
        self._input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> Any:
        features = self._model(dict(zip(self._input_names, inputs, strict=True)))
        if isinstance(self._model, CrossEncoder):
            return self._model.activation_fn(features["scores"])
        return features["sentence_embedding"]


def _export(job: EncoderJob, model: Any, path: Path) -> None:
    example = model.tokenizer(job.inputs(["a b c", "a"]), padding=True, return_tensors="pt")
    names = list(example)
    with warnings.catch_warnings(action="ignore"):  # The tracer warns of each test of a shape.
        torch.onnx.export(
            _WholeModel(model, names).eval(),
            tuple(example.values()),
            path,
            input_names=names,
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in names},
            opset_version=17,
            dynamo=False,
        )


@dataclass(frozen=True)
class _OnnxRunner:
    """Tokenizes texts, sorts them by length, and runs them in padded batches."""

    job: EncoderJob
    session: Any
    tokenizer: Tokenizer
    pad_id: int

    def encode(self, batch_tokens: int, texts: Sequence[str]) -> Rows:
        encodings = self.tokenizer.encode_batch_fast(self.job.inputs(texts))
        order = sorted(range(len(texts)), key=lambda index: -len(encodings[index]))
        batches = _cut_batches([encodings[index] for index in order], batch_tokens)
        rows: Rows = np.concatenate([self._run(batch) for batch in batches])
        return rows[np.argsort(order)].reshape(len(texts), -1)

    def _run(self, batch: Sequence[Encoding]) -> Any:
        for encoding in batch:
            encoding.pad(len(batch[0]), pad_id=self.pad_id)
        names = [each.name for each in self.session.get_inputs()]
        feed = {name: np.array([getattr(each, _INPUTS[name]) for each in batch]) for name in names}
        return self.session.run(None, feed)[0]


def _cut_batches(longest_first: list[Encoding], batch_tokens: int) -> Iterator[list[Encoding]]:
    """A limit on tokens suits the CPU's caches at every length, as a fixed batch size cannot."""
    first = 0
    while first < len(longest_first):
        count = max(round(batch_tokens / len(longest_first[first])), 1)
        yield longest_first[first : first + count]
        first += count
