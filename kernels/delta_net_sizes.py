"""The sizes of a gated delta net's inputs and state. Model configs use them, so it has no torch."""

import math


def delta_net_channels(key_heads: int, value_heads: int, key_size: int, value_size: int) -> int:
    """The width of a token's queries, keys and values, which all pass through the convolution."""
    return 2 * key_heads * key_size + value_heads * value_size


def delta_net_state_rows(
    key_heads: int, value_heads: int, key_size: int, value_size: int, conv_width: int
) -> int:
    """The size of a layer's state, in rows of `value_size` floats.

    Each value head's matrix takes `key_size` rows. The convolution's last `conv_width - 1` inputs
    follow as [tokens, channels], the oldest first, and are padded to a whole row.
    """
    channels = delta_net_channels(key_heads, value_heads, key_size, value_size)
    return value_heads * key_size + math.ceil((conv_width - 1) * channels / value_size)
