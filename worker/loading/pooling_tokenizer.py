"""The tokenizer of a model that pools, as sentence-transformers builds it.

That library uses AutoTokenizer, which rebuilds most tokenizers from their class and the options in
tokenizer_config.json. Where those disagree with tokenizer.json, they win.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.config_fields import RawConfig, refuse_if_set, supported
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.pooling_config import PoolingConfig
from nanoserve.worker.loading.transformers_files import quiet_transformers

# Any other key would be an argument too, and some arguments make transformers read another path.
_PASSED_KEYS = (
    r"\w+_token|(additional|extra)_special_tokens|added_tokens_decoder|tokenizer_class"
    r"|model_input_names|do_lower_case|strip_accents|tokenize_chinese_chars|add_prefix_space|legacy"
)
_CLASS_NAME = r"\w+Tokenizer(Fast)?|TokenizersBackend"


def vocabulary_file(files: ModelFiles) -> str:
    """Older BERT models have only the list of their tokens."""
    has_only_list = not files.find("tokenizer.json") and files.find("vocab.txt")
    return "vocab.txt" if has_only_list else "tokenizer.json"


def load_pooling_tokenizer(
    files: ModelFiles, config: RawConfig, pooling: PoolingConfig
) -> TextAssets:
    """Fills in the tokenizer, and what only it can tell. `config` is config.json's content."""
    tokenizer = _load_with_transformers(files, config)
    backend = tokenizer.backend_tokenizer
    # Many files hold the lengths that were last used in training.
    backend.no_truncation()
    backend.no_padding()
    if pooling.lowercases:
        _add_lowercasing(backend)
    if pooling.mode is None:
        _check_pair_ending(files, backend, config.get("pad_token_id"))
    assets = TextAssets(tokenizer_json=backend.to_str())
    assets.pooling.has_token_types = "token_type_ids" in tokenizer.model_input_names
    for name, prompt in pooling.prompts.items():
        if prompt and not pooling.pools_prompts:
            token_ids = backend.encode(prompt).ids
            # The token that ends a lone prompt comes after the text in a whole input.
            has_end = bool(token_ids) and token_ids[-1] in tokenizer.all_special_ids
            assets.pooling.pooling_starts[name] = len(token_ids) - has_end
    return assets


def _load_with_transformers(files: ModelFiles, config: RawConfig) -> Any:
    options = files.read_json("tokenizer_config.json")
    class_name = options.get("tokenizer_class") or config.get("tokenizer_class")
    try:
        refuse_if_set(options, "split_special_tokens", "auto_map")
        supported("truncation_side", options.get("truncation_side", "right"), "right")
    except NanoserveError as error:
        raise files.fault(f"tokenizer_config.json: {error}", error.reason) from None
    unsupported_class = f"tokenizer_class {quote(class_name)} is not supported"
    if class_name and not re.fullmatch(_CLASS_NAME, str(class_name)):
        raise files.fault(unsupported_class, Reason.UNSUPPORTED_MODEL)

    vocabulary = vocabulary_file(files)
    files.require(vocabulary)
    unreadable = f"cannot read {vocabulary} with the tokenizer_class {quote(class_name)}"
    texts = {
        vocabulary: files.read_text(vocabulary),
        "added_tokens.json": files.read_text("added_tokens.json"),
        "config.json": json.dumps({"model_type": config.get("model_type")}),
        "tokenizer_config.json": _passed_on(options | {"tokenizer_class": class_name}),
        "special_tokens_map.json": _passed_on(files.read_json("special_tokens_map.json")),
    }
    with quiet_transformers() as transformers, tempfile.TemporaryDirectory() as folder:
        for filename, text in texts.items():
            if text:
                Path(folder, filename).write_text(text, encoding="utf-8")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the libraries raise nothing narrower
            raise files.fault(f"{unreadable}: {first_line(error)}") from error
        # Routers cannot run a tokenizer that is written in Python.
        if not isinstance(tokenizer, transformers.TokenizersBackend):
            raise files.fault(unsupported_class, Reason.UNSUPPORTED_MODEL)
    # A class that finds no vocabulary in its format makes up one of special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise files.fault(f"{unreadable}: it has no tokens")
    return tokenizer


def _passed_on(options: RawConfig) -> str:
    return json.dumps({key: options[key] for key in options if re.fullmatch(_PASSED_KEYS, key)})


def _add_lowercasing(tokenizer: Tokenizer) -> None:
    """Lowercasing comes before the other normalizers, unless it is one of them already."""
    current: Any = tokenizer.normalizer
    steps = [] if current is None else [current]
    if isinstance(current, normalizers.Sequence):
        steps = [current[index] for index in range(len(current))]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _check_pair_ending(files: ModelFiles, tokenizer: Tokenizer, pad_token_id: object) -> None:
    """A decoder's classifier reads the last token that is not padding, and we read the last."""
    if tokenizer.encode("a", "b").ids[-1:] == [pad_token_id]:
        problem = "config.json: a pad_token_id that ends every input is not supported in a reranker"
        raise files.fault(problem, Reason.UNSUPPORTED_MODEL)
