"""A small random Llama in GGUF, written by the `gguf` package, and the same weights expanded."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.checkpoints import (
    BOS,
    CHAT_TEMPLATE,
    END,
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    save_checkpoint,
)

HEAD_SIZE = 32
# Rows of 256 are the shortest that K-quants have.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": HEAD_SIZE,
}
# Each layer mixes types among the projections that are fused.
MIXED_TYPES = {
    "token_embd": Type.Q6_K,
    "output": Type.Q8_0,
    "blk.0.attn_q": Type.Q4_K,
    "blk.0.attn_k": Type.Q4_K,
    "blk.0.attn_v": Type.Q6_K,
    "blk.0.attn_output": Type.Q5_K,
    "blk.0.ffn_gate": Type.IQ4_XS,
    "blk.0.ffn_up": Type.Q4_0,
    "blk.0.ffn_down": Type.Q6_K,
    "blk.1.attn_q": Type.Q5_0,
    "blk.1.attn_k": Type.Q5_1,
    "blk.1.attn_v": Type.BF16,
    "blk.1.attn_output": Type.Q4_1,
    "blk.1.ffn_gate": Type.MXFP4,
    "blk.1.ffn_up": Type.IQ4_NL,
    "blk.1.ffn_down": Type.Q4_K,
}
METADATA = {
    "llama.block_count": 2,
    "llama.context_length": 1024,
    "llama.embedding_length": 256,
    "llama.feed_forward_length": 256,
    "llama.attention.head_count": 8,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
}
_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.token_type": [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 3,
    "tokenizer.ggml.bos_token_id": BOS,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}
# Without these, Phi-3's converter asks for a SentencePiece model, and Qwen's adds a token.
TOKENIZER_CONFIG = {
    "tokenizer_class": "GPT2Tokenizer",
    "unk_token": "<|end|>",
    "pad_token": "<|end|>",
}
TENSOR_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


def random_blocks(tensor_type, rows, columns, largest=0.15):
    """Random bytes, since the package cannot quantize to most types. No value exceeds `largest`."""
    rng = np.random.default_rng([tensor_type, rows, columns])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    if block_size == 1:
        return gguf.quantize(rng.normal(0, largest / 4, (rows, columns)).astype("f4"), tensor_type)
    usable = np.empty((0, block_bytes), np.uint8)
    while len(usable) < 64:
        blocks = rng.integers(256, size=(1024, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, tensor_type)
            peaks = np.abs(values).max(axis=1)
        usable = np.concatenate([usable, blocks[(largest / 8 < peaks) & (peaks < largest)]])
    return usable[rng.integers(len(usable), size=rows * columns // block_size)].reshape(rows, -1)


def interleave_halves(rows):
    """Reorders the rows of each head of Q or K, as llama.cpp's converter does for Llama."""
    heads = rows.reshape(-1, 2, HEAD_SIZE // 2, rows.shape[1])
    return heads.swapaxes(1, 2).reshape(rows.shape)


def add_a_merge(folder):
    """A GGUF file cannot hold an empty list of merges. The new token replaces that of a byte."""
    path = Path(folder, "tokenizer.json")
    model = json.loads(path.read_text())["model"]
    model["vocab"]["ab"] = model["vocab"].pop(max(model["vocab"]))
    edit_json(path, model=model | {"merges": [["a", "b"]]})


def tokenizer_metadata(folder):
    """The keys that describe a tiny checkpoint's tokenizer, which first gets a merge."""
    add_a_merge(folder)
    tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())
    added = [token["content"] for token in tokenizer["added_tokens"]]
    tokens = [*tokenizer["model"]["vocab"], *added]
    assert len(tokens) == VOCAB_SIZE
    return _TOKENIZER | {"tokenizer.ggml.tokens": tokens}


def write_gguf(path, architecture, metadata, tensors, **writer_options):
    """A tensor is its data and its type. An entry that is None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        if type(value) is int and 0 <= value < 2**32:
            writer.add_uint32(key, value)  # llama.cpp takes no other type for a size.
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class TinyGguf:
    """`expanded` is a checkpoint in float32, and `save` writes the same values as GGUF."""

    def __init__(self, folder):
        self.expanded = save_checkpoint(folder, **SIZES)
        self.tensors = {}  # by the file's names, each with its data and its type
        edit_weights(Path(folder), self._replace_matrices)
        self.metadata = METADATA | tokenizer_metadata(folder)

    def _replace_matrices(self, weights):
        for name, weight in weights.items():
            module = TENSOR_NAMES.get_name(name.removesuffix(".weight"))
            tensor_type = MIXED_TYPES.get(module, Type.F32)
            data = weight.numpy()
            if weight.ndim == 2:
                data = random_blocks(tensor_type, *weight.shape)
                weights[name] = torch.tensor(gguf.dequantize(data, tensor_type))
            if module.endswith(("attn_q", "attn_k")):
                data = interleave_halves(data)
            self.tensors[f"{module}.weight"] = data, tensor_type

    def save(self, path, metadata=(), tensors=(), architecture="llama", **writer_options):
        """`metadata` and `tensors` are changes, in which None removes an entry."""
        metadata = self.metadata | dict(metadata)
        tensors = self.tensors | dict(tensors)
        return write_gguf(path, architecture, metadata, tensors, **writer_options)
