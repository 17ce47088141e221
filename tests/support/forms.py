"""Random weights in each variant of the in-memory form that some file format produces."""

import torch

from nanoserve.kernels.quantized import Factor, QuantizedWeight

FP8 = torch.float8_e4m3fn
HALF = torch.float16
PER_OUTPUT = None
WIDE_TABLE = (-128, -90, -70, -55, -40, -28, -17, -6, 3, 12, 24, 39, 56, 75, 99, 127)
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
K_LEVELS = (HALF, 256), (torch.int8, 32)

# Each has the codes' dtype and bits, the dtype and group size of each level, and the table.
FORMS = {
    "Q4_0": (torch.int8, 4, [(HALF, 32)], [], None),
    "Q5_1": (torch.uint8, 5, [(HALF, 32)], [(HALF, 32)], None),
    "Q8_0": (torch.int8, 8, [(HALF, 32)], [], None),
    "Q4_K": (torch.uint8, 4, K_LEVELS, K_LEVELS, None),
    "Q6_K": (torch.int8, 6, [(HALF, 256), (torch.int8, 16)], [], None),
    "IQ4_XS": (torch.uint8, 4, K_LEVELS, [], WIDE_TABLE),
    "MXFP4": (torch.uint8, 4, [(torch.bfloat16, 32)], [], DOUBLED_FP4),
    "NVFP4": (torch.uint8, 4, [(torch.float32, PER_OUTPUT), (FP8, 16)], [], DOUBLED_FP4),
    "AWQ": (torch.uint8, 4, [(HALF, 128)], [(HALF, 128), (torch.int8, 128)], None),
    "6 bits by 96": (torch.int8, 6, [(torch.bfloat16, 96)], [(torch.bfloat16, 96)], None),
    "8 bits by 16": (torch.uint8, 8, [(HALF, 16)], [(HALF, PER_OUTPUT)], None),
    "FP8": (FP8, 8, [(torch.float32, PER_OUTPUT)], [], None),
    "FP8 by 128": (FP8, 8, [(torch.bfloat16, 128)], [], None),
    "FP8 by 16": (FP8, 8, [(HALF, 16)], [], None),
}


def random_form(name, outputs, columns):
    """The first output has only the largest code, and the last only the smallest."""
    dtype, bits, scales, offsets, table = FORMS[name]
    if dtype == FP8:
        stored = torch.randint(256, (outputs, columns), dtype=torch.uint8)
        codes = torch.where(stored & 127 == 127, 0, stored).view(FP8)  # 127 is NaN
    else:
        lowest = -(2 ** (bits - 1)) if dtype == torch.int8 else 0
        codes = torch.randint(lowest, lowest + 2**bits, (outputs, columns), dtype=dtype)
        codes[-1] = lowest
        codes[0] = lowest + 2**bits - 1

    def level(dtype, group_size):
        shape = outputs, -(-columns // (group_size or columns))
        values = torch.randint(-63, 64, shape) if dtype == torch.int8 else torch.randn(shape) / 64
        if group_size is PER_OUTPUT:
            return Factor.per_output(values.to(dtype), columns)
        return Factor(values.to(dtype), group_size)

    scale_levels = tuple(level(*each) for each in scales)
    return QuantizedWeight(
        codes, bits, scale_levels, tuple(level(*each) for each in offsets), table
    )
