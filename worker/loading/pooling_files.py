"""Decides whether a model pools, and reads sentence-transformers' files as that library does.

modules.json lists a Transformer, which is the model itself, and then the modules that follow it.
Without that file, an encoder takes the mean of its tokens, and a classifier is a reranker.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, refuse_if_set, supported
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.pooling_config import DenseModule, NormalizeModule, PoolingConfig

_MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = "sentence_bert_config.json"
# Early versions named that file after the model type.
_TYPES_WITH_OWN_CONFIG = "roberta", "xlm-roberta"
_PLAIN_ENCODER = r"(Bert|Roberta|XLMRoberta|MPNet)(Model|ForPreTraining)|.*ForMaskedLM"
_UNLIMITED_LENGTH = 2**31  # transformers saves 10**30 for a tokenizer without a limit

# The output that each of the Transformer's tasks takes from the model.
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_TRANSFORMER_KEYS = (
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
)
_MODES: dict[str, Any] = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
# Before `pooling_mode`, each mode had a flag.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Any] = {
    "Identity": None,
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
# Modules pass their results on by name.
_EMBEDDING = "sentence_embedding"
_SCORES = "scores"


def read_pooling(files: ModelFiles, config: RawConfig) -> PoolingConfig | None:
    """Returns None for a model that generates. `config` is the content of config.json."""
    if files.read_text(_MODULES) is None:
        return _default_pooling(files, config)

    filename = _TRANSFORMER_CONFIG
    if not files.read_json(filename) and config.get("model_type") in _TYPES_WITH_OWN_CONFIG:
        filename = f"sentence_{config['model_type']}_config.json"
    with _reading(files, filename) as transformer:
        # Such a reranker compares the logits of two answers, so it is served as a language model.
        if transformer.get("transformer_task") == "text-generation":
            return None
        is_classifier = _read_transformer_task(transformer) == "sequence-classification"
        lowercases = read(transformer, "do_lower_case", bool, False)
        max_seq_len = _read_optional(transformer, "max_seq_length")

    with _reading(files, _MODEL_CONFIG) as model:
        model_type = model.get("model_type", "SentenceTransformer")
        supported("model_type", model_type, "SentenceTransformer", "CrossEncoder")
        is_reranker = model_type == "CrossEncoder"
        prompts = _read_prompts(model, is_reranker)
        default_prompt_name = read(model, "default_prompt_name", str, "")
        if default_prompt_name:
            supported("default_prompt_name", default_prompt_name, *prompts)
        max_size = None if is_reranker else _read_optional(model, "truncate_dim")
    pooling = PoolingConfig(
        task="rerank" if is_reranker else "embed",
        mode=None,
        score_activation=_read_score_activation(files) if is_reranker else None,
        max_size=max_size,
        max_seq_len=max_seq_len or _read_tokenizer_limit(files),
        lowercases=lowercases,
        prompts=prompts,
        default_prompt_name=default_prompt_name,
    )
    return _add_modules(files, pooling, is_classifier)


def _default_pooling(files: ModelFiles, config: RawConfig) -> PoolingConfig | None:
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures and type(architectures) is list else ""
    if architecture.endswith("ForSequenceClassification"):
        activation = _read_score_activation(files, has_model_config=False)
        pooling = PoolingConfig(task="rerank", mode=None, score_activation=activation)
    elif re.fullmatch(_PLAIN_ENCODER, architecture):
        pooling = PoolingConfig(task="embed", mode="mean", prompts=_read_prompts({}, False))
    else:
        return None
    # sentence-transformers would then pass each input through the template.
    has_embedded_template = files.read_json("tokenizer_config.json").get("chat_template")
    if has_embedded_template or files.read_text("chat_template.jinja"):
        problem = f"a chat template is not supported for {quote(architecture)}"
        raise files.fault(problem, Reason.UNSUPPORTED_MODEL)
    return replace(pooling, max_seq_len=_read_tokenizer_limit(files))


def _add_modules(files: ModelFiles, pooling: PoolingConfig, is_classifier: bool) -> PoolingConfig:
    """Follows the modules after the Transformer. Each must take the result of the one before."""
    listed = _list_modules(files)
    result_name = _SCORES
    if not is_classifier:
        if not listed or listed[0][0] != "Pooling":
            problem = f"{_MODULES}: a Pooling module must follow the Transformer"
            raise files.fault(problem, Reason.UNSUPPORTED_MODEL)
        with _reading(files, f"{listed.pop(0)[1]}/config.json", is_required=True) as fields:
            mode = _read_mode(fields)
            pools_prompts = read(fields, "include_prompt", bool, True) or mode == "last"
        pooling = replace(pooling, mode=mode, pools_prompts=pools_prompts)
        result_name = _EMBEDDING

    modules: list[DenseModule | NormalizeModule] = []
    for kind, folder in listed:
        if is_classifier or kind == "Pooling":
            problem = f"{_MODULES}: a {kind} module is not supported in that place"
            raise files.fault(problem, Reason.UNSUPPORTED_MODEL)
        with _reading(files, f"{folder}/config.json", is_required=kind == "Dense") as fields:
            input_name = fields.get("module_input_name", _EMBEDDING)
            supported("module_input_name", input_name, result_name)
            result_name = read(fields, "module_output_name", str, input_name)
            modules.append(_read_dense(fields, folder) if kind == "Dense" else NormalizeModule())

    expected_name = _SCORES if pooling.task == "rerank" else _EMBEDDING
    if result_name != expected_name:
        problem = f"{_MODULES}: the last module gives {quote(result_name)}, not {expected_name}"
        raise files.fault(problem, Reason.UNSUPPORTED_MODEL)
    return replace(pooling, modules=tuple(modules))


def _list_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Returns the class and the folder of each module after the Transformer."""
    entries = files.parse_json(_MODULES)
    with _naming(files, _MODULES):
        if type(entries) is not list or not entries or any(type(e) is not dict for e in entries):
            refuse("its content", "a list of modules", entries)
        first, *others = entries
        supported("first module", _own_class(read(first, "type", str)), "Transformer")
        if folder := read(first, "path", str):
            message = f"the Transformer's files must be at the top, and not in {quote(folder)}"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
        listed = []
        for entry in others:
            kind = _own_class(read(entry, "type", str))
            supported("module", kind, "Pooling", "Dense", "Normalize", "Dropout")
            folder = read(entry, "path", str)
            if not re.fullmatch(r"\w[\w.-]{0,99}", folder):
                refuse("path", "the name of a folder beside this file", folder)
            if kind != "Dropout":  # It acts only in training.
                listed.append((kind, folder))
        return listed


def _own_class(path: str) -> str:
    """The library's classes have moved between versions. Any other class keeps its whole path."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _read_transformer_task(fields: RawConfig) -> str:
    refuse_if_set(fields, *(key for key in fields if key not in _TRANSFORMER_KEYS))
    task = read(fields, "transformer_task", str, "feature-extraction")
    supported("transformer_task", task, *_OUTPUTS)
    usual_call = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    # The modality "message" would pass each input through a chat template.
    for modality, call in read(fields, "modality_config", dict, {}).items():
        supported("in modality_config, the modality", modality, "text")
        supported("in modality_config, the call", call, usual_call)
    return str(task)


def _read_prompts(fields: RawConfig, is_reranker: bool) -> dict[str, str]:
    """Every embedding model has the prompts query and document, even if they are empty."""
    prompts = {} if is_reranker else {"query": "", "document": ""}
    for name, text in read(fields, "prompts", dict, {}).items():
        key = f"the prompt {quote(name)}"
        prompts[name] = read({key: text}, key, str, "")
    return prompts


def _read_mode(fields: RawConfig) -> Any:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if fields.get(flag)]
    mode = fields.get("pooling_mode", flagged or "mean")
    if type(mode) is list and len(mode) == 1:
        mode = mode[0]
    return _MODES[supported("pooling_mode", mode, *_MODES)]


def _read_dense(fields: RawConfig, folder: str) -> DenseModule:
    refuse_if_set(fields, "use_residual")
    return DenseModule(
        name="linear",
        inputs=read(fields, "in_features", int),
        outputs=read(fields, "out_features", int),
        has_bias=read(fields, "bias", bool, True),
        activation=_read_activation(fields, "activation_function", "torch.nn.Tanh"),
        filename=f"{folder}/model.safetensors",
    )


def _read_score_activation(files: ModelFiles, has_model_config: bool = True) -> Any:
    """Three generations of the library have each saved it in another place."""
    if has_model_config:
        with _reading(files, _MODEL_CONFIG) as model:
            if model.get("activation_fn") is not None:
                return _read_activation(model, "activation_fn")
    with _reading(files, "config.json") as config:
        nested = read(config, "sentence_transformers", dict, {})
        if "activation_fn" in nested:
            return _read_activation(nested, "activation_fn")
        return _read_activation(config, "sbert_ce_default_activation_function")


def _read_activation(fields: RawConfig, key: str, default: str = "torch.nn.Sigmoid") -> Any:
    path = read(fields, key, str, default)
    name = path.rpartition(".")[2] if path.startswith("torch.nn.") else path
    return _ACTIVATIONS[supported(key, name, *_ACTIVATIONS)]


def _read_tokenizer_limit(files: ModelFiles) -> int | None:
    with _reading(files, "tokenizer_config.json") as fields:
        key = "model_max_length" if "model_max_length" in fields else "max_len"
        limit = fields.get(key)
        if isinstance(limit, int | float) and limit >= _UNLIMITED_LENGTH:
            return None
        return _read_optional(fields, key)


def _read_optional(fields: RawConfig, key: str) -> int | None:
    return None if fields.get(key) is None else int(read(fields, key, int))


@contextmanager
def _reading(files: ModelFiles, filename: str, is_required: bool = False) -> Iterator[RawConfig]:
    """Gives a JSON file's fields, and names the file in any error about them."""
    if is_required:
        files.require(filename)
    fields = files.read_json(filename)
    with _naming(files, filename):
        yield fields


@contextmanager
def _naming(files: ModelFiles, filename: str) -> Iterator[None]:
    try:
        yield
    except NanoserveError as error:
        raise files.fault(f"{filename}: {error}", error.reason) from None
