"""Fits the model and its KV cache into memory, or says what does not fit."""

from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.kernels.interface import MAX_HEAD_SIZE, Kernels
from nanoserve.worker.device.devices import Room
from nanoserve.worker.models.config import ModelConfig


def check_fit(config: ModelConfig, weight_bytes: int, free_bytes: int) -> None:
    """What can be refused before any weights load."""
    if config.head_size > MAX_HEAD_SIZE:
        message = f"the model's head size is {config.head_size}; the limit is {MAX_HEAD_SIZE}"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)
    if weight_bytes > free_bytes:
        raise _too_little("the weights need", weight_bytes, free_bytes)


def choose_block_size(settings: Settings, kernels: Kernels) -> int:
    size = settings.kvcache_block_size or kernels.smallest_block
    if size < kernels.smallest_block:
        message = (
            f"kvcache_block_size is {size}; this {kernels.name} needs {kernels.smallest_block}"
        )
        raise NanoserveError(Reason.INVALID_SETTING, message)
    return size


def size_cache(
    config: ModelConfig, settings: Settings, block_size: int, bytes_per_token: int, room: Room
) -> tuple[int, int]:
    """The number of blocks, and the longest sequence."""
    block_bytes = block_size * bytes_per_token
    longest = settings.max_seq_len or config.max_positions
    if num_blocks := settings.num_kvcache_blocks:
        if num_blocks * block_bytes > room.free:
            what = f"num_kvcache_blocks={num_blocks:,} needs"
            raise _too_little(what, num_blocks * block_bytes, room.free)
    else:
        affordable = room.for_cache // block_bytes
        num_blocks = min(settings.max_num_seqs * -(-longest // block_size), affordable)
        if num_blocks < 1:
            message = f"too little memory: no room for a KV block within {room.rule}"
            raise NanoserveError(Reason.OUT_OF_MEMORY, message)
    capacity = num_blocks * block_size
    if settings.max_seq_len and settings.max_seq_len > capacity:
        message = (
            f"max_seq_len is {longest:,}, and the KV cache holds {capacity:,} tokens; "
            "lower max_seq_len or raise num_kvcache_blocks"
        )
        raise NanoserveError(Reason.OUT_OF_MEMORY, message)
    return num_blocks, min(longest, capacity)


def _too_little(what: str, needed: int, free: int) -> NanoserveError:
    sizes = f"{needed / 2**20:,.0f} MiB in each worker, and {free / 2**20:,.0f} MiB are free"
    return NanoserveError(Reason.OUT_OF_MEMORY, f"too little memory: {what} {sizes}")
