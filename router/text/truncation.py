"""Cuts a prompt's token ids down to `truncate_prompt_tokens`.

To drop whole turns of a chat instead, see `ChatTemplate.encode_truncated`.
"""

from collections.abc import Sequence

from nanoserve.common.api.sampling_params import FIT_CONTEXT, SamplingParams
from nanoserve.router.text.tokenizer import Frame


def truncate_and_frame(
    token_ids: Sequence[int], frame: Frame, params: SamplingParams, max_seq_len: int
) -> list[int]:
    """Returns the ids between the frame's special tokens, which count towards the limit.

    At least one of the ids stays, even if the special tokens leave no room for it.
    """
    limit = params.truncate_prompt_tokens
    if limit == FIT_CONTEXT:
        limit = max_seq_len - (params.max_tokens or 1)
    # If the answer alone fills the context, the error that follows should have the true length.
    if limit is not None and limit > 0:
        num_kept = max(limit - frame.num_tokens, 1)
        is_cut_at_end = params.truncation_side == "right"
        token_ids = token_ids[:num_kept] if is_cut_at_end else token_ids[-num_kept:]
    return [*frame.start, *token_ids, *frame.end]
