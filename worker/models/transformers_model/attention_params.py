"""Works out what a model's attention call asks for, and refuses what the kernels cannot do."""

import sys
from functools import cache

import torch
from torch import Tensor

from nanoserve.kernels.layer_types import AttentionParams
from nanoserve.worker.models.transformers_model.attention import MaskRule
from nanoserve.worker.models.transformers_model.skeleton import unsupported
from nanoserve.worker.models.transformers_model.step import AttentionCall

_NOT_CAUSAL = "its attention is neither causal nor a causal sliding window"
_APPLIED_OPTIONS = {"scaling", "softcap", "s_aux"}
# These cannot change a result, or say no more than the mask does.
_HARMLESS_OPTIONS = {
    "is_causal",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


def read_attention_params(calls: list[AttentionCall], max_seq_len: int) -> list[AttentionParams]:
    @cache  # Layers share their masks.
    def window_of(mask: MaskRule, device: torch.device) -> int:
        return _read_window(mask, max_seq_len, device)

    all_params = []
    for call in calls:
        _check_options(call)
        if not call.options.get("is_causal", getattr(call.module, "is_causal", True)):
            raise unsupported(_NOT_CAUSAL)
        if not isinstance(call.mask, MaskRule):
            raise unsupported(f"{type(call.module).__name__} makes an attention mask of its own")
        sinks = call.options.get("s_aux")
        scale = call.options.get("scaling")
        params = AttentionParams(
            scale=call.query.shape[3] ** -0.5 if scale is None else float(scale),
            window=window_of(call.mask, call.query.device),
            softcap=float(call.options.get("softcap") or 0),
            sinks=None if sinks is None else sinks.float().reshape(call.query.shape[1]).clone(),
        )
        _compare_with_eager_attention(call, params)
        all_params.append(params)
    return all_params


def check_masks(calls: list[AttentionCall], all_params: list[AttentionParams]) -> None:
    """`calls` are from a run of the whole model, which may give its body masks of its own."""
    for call, params in zip(calls, all_params, strict=True):
        indices = torch.arange(call.query.shape[2], device=call.query.device)
        distances = indices[:, None] - indices
        expected = (distances >= 0) & (distances < (params.window or len(indices)))
        if isinstance(call.mask, MaskRule):
            visible = call.mask.is_visible(indices[0], indices[0], indices[:, None], indices)
        elif isinstance(call.mask, Tensor):
            visible = call.mask if call.mask.dtype == torch.bool else call.mask == 0
        else:
            visible = torch.ones_like(expected)
        if not (visible == expected).all():
            raise unsupported(_NOT_CAUSAL)


def _check_options(call: AttentionCall) -> None:
    for name, value in call.options.items():
        is_off = value is None or (name == "dropout" and not value)
        if not is_off and name not in _APPLIED_OPTIONS | _HARMLESS_OPTIONS:
            raise unsupported(f"the attention argument {name} is not supported")


def _read_window(mask: MaskRule, max_seq_len: int, device: torch.device) -> int:
    """Returns the size of the mask's sliding window, or 0 if the mask is plainly causal."""
    zero = torch.tensor(0, device=device)
    keys = torch.arange(max_seq_len, device=device)
    last = max_seq_len - 1
    window = int(mask.is_visible(zero, zero, zero + last, keys).sum())
    for query in 0, 1, window - 1, window, last // 3, last // 2, last - 1, last:
        expected = (keys <= query) & (keys > query - window)
        is_in_context = 0 <= query <= last
        if is_in_context and not mask.is_visible(zero, zero, zero + query, keys).equal(expected):
            raise unsupported(_NOT_CAUSAL)
    return 0 if window == max_seq_len else window


def _compare_with_eager_attention(call: AttentionCall, params: AttentionParams) -> None:
    """A model's own attention function may read more from its module than the call passes on."""
    name = type(call.module).__name__
    eager = getattr(sys.modules[type(call.module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise unsupported(f"{name} has no eager attention to check ours against")
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(each.shape, generator=generator).to(each.device)
        for each in (call.query, call.key, call.value)
    )
    # Scores get a standard deviation of 8, at which a soft cap shows.
    query *= 8 / (params.scale * query.shape[3] ** 0.5)
    num_tokens = query.shape[2]
    causal_mask = query.new_full((1, 1, num_tokens, num_tokens), -torch.inf).triu(1)

    expected, _ = eager(call.module, query, key, value, causal_mask, **call.options)
    ours = _plain_attention(query, key, value, causal_mask, params)
    if not torch.allclose(ours, expected.float(), atol=1e-3):
        raise unsupported(f"{name} computes attention in a way of its own")


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams
) -> Tensor:
    queries_per_kv_head = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(queries_per_kv_head, dim=1).mT * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    scores += mask
    log_total = scores.logsumexp(dim=3, keepdim=True)
    if params.sinks is not None:
        log_total = log_total.logaddexp(params.sinks[:, None, None])
    weights = torch.exp(scores - log_total)
    return (weights @ value.repeat_interleave(queries_per_kv_head, dim=1)).transpose(1, 2)
