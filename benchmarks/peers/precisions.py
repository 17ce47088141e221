"""What each value of the benchmarks' `--bits` flag stands for."""

from benchmarks.peers import install
from benchmarks.support.models import model_config

BITS = 16, 8, 4
FOUR_BIT_TYPE = "Q4_K_M"  # At 4 bits, nanoserve and llama.cpp both read a GGUF file of this type.


def serve_arguments(model: str, bits: int) -> list[str]:
    """Returns the model and the flags with which `nanoserve serve` runs at this precision."""
    if bits == 4:
        return [str(install.gguf_file(model, FOUR_BIT_TYPE))]
    return [model, "--quantization", "int8"] if bits == 8 else [model]


def stored_bits(model: str, bits: int) -> float:
    """Returns the mean size of a weight. A GGUF file has scales, and mixes several widths."""
    if bits != 4:
        return bits
    file_bytes = install.gguf_file(model, FOUR_BIT_TYPE).stat().st_size
    return 8 * file_bytes / model_config(model).num_parameters
