"""The tokenizer of a model that pools, as sentence-transformers builds it.

That library uses AutoTokenizer, which rebuilds most tokenizers from their class and the options in
tokenizer_config.json. Where those disagree with tokenizer.json, they win.
"""

from typing import Any

from tokenizers import Tokenizer, normalizers

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.loading.auto_tokenizer import load_auto_tokenizer, passed_on
from nanoserve.worker.loading.config_fields import RawConfig, refuse_if_set, supported
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.pooling_config import PoolingConfig
from nanoserve.worker.loading.tokenizer_files import TokenizerFiles, check_post_processor


def load_pooling_tokenizer(
    files: ModelFiles, config: RawConfig, pooling: PoolingConfig
) -> TextAssets:
    """Fills in the tokenizer, and what only it can tell. `config` is config.json's content."""
    tokenizer = _load_with_transformers(files, config)
    backend = tokenizer.backend_tokenizer
    check_post_processor(files, backend, is_for_pairs=False)
    if pooling.task == "rerank":
        check_post_processor(files, backend, is_for_pairs=True)
    # Many files hold the lengths that were last used in training.
    backend.no_truncation()
    backend.no_padding()
    if pooling.lowercases:
        _add_lowercasing(backend)
    if pooling.mode is None:
        _check_pair_ending(files, backend, config.get("pad_token_id"))
    assets = TextAssets(
        tokenizer_json=backend.to_str(), special_tokens=tokenizer.special_tokens_map
    )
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
    try:
        refuse_if_set(options, "split_special_tokens", "auto_map")
        supported("truncation_side", options.get("truncation_side", "right"), "right")
    except NanoserveError as error:
        raise files.fault(f"tokenizer_config.json: {error}", error.reason) from None
    contents = {
        **_read_vocabulary(files),
        "added_tokens.json": files.read_text("added_tokens.json"),
        "special_tokens_map.json": passed_on(files.read_json("special_tokens_map.json")),
    }
    return load_auto_tokenizer(files, config, options, contents)


def _read_vocabulary(files: ModelFiles) -> dict[str, str | bytes | None]:
    """Older BERT models have only the list of their tokens."""
    if contents := TokenizerFiles(files).read_vocabulary():
        return contents
    files.require("vocab.txt" if files.find("vocab.txt") else "tokenizer.json")
    return {"vocab.txt": files.read_text("vocab.txt")}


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
