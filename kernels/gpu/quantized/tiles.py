"""How a matrix product is cut into programs. Linear layers and experts share these choices."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from triton import cdiv

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.quantized import matmul
from nanoserve.kernels.gpu.quantized.matrix import BLOCK_COLUMNS, BlockedMatrix

_MAX_SPLITS = 16
_MIN_BLOCKS_PER_SPLIT = 2
_SUMMED_OUTPUTS_PER_PROGRAM = 512


@dataclass(frozen=True)
class ProductTile:
    """The part of a product that one program computes."""

    rows: int
    outputs: int
    num_threads: int
    # Split-K aims at this many programs for each multiprocessor. A small tile has few loads in
    # flight, so it takes several to keep the memory busy.
    programs_per_multiprocessor: int
    max_stages: int = 4  # The depth of the software pipeline, if shared memory allows it.

    def count_splits(self, chip: Chip, num_tiles: int, num_blocks: int) -> int:
        """Returns the number of programs that must share each tile's inputs to fill the chip."""
        wanted_splits = self.programs_per_multiprocessor * chip.multiprocessors // num_tiles
        max_splits = min(num_blocks // _MIN_BLOCKS_PER_SPLIT, _MAX_SPLITS)
        return max(min(wanted_splits, max_splits), 1)


# WARMUP_ROW_COUNTS in interface.py must reach each of these, and the BLAS path of linear.py.
SMALL_TILE = ProductTile(rows=16, outputs=64, num_threads=128, programs_per_multiprocessor=4)
# With twice as many outputs as rows, Triton gives each warp outputs of its own to dequantize.
MEDIUM_TILE = ProductTile(rows=64, outputs=128, num_threads=128, programs_per_multiprocessor=2)
LARGE_TILE = ProductTile(rows=128, outputs=128, num_threads=256, programs_per_multiprocessor=1)
# Three of these fit a multiprocessor, so one can multiply while the others dequantize.
_WGMMA_MEDIUM_TILE = replace(MEDIUM_TILE, outputs=64, programs_per_multiprocessor=3, max_stages=3)


def weight_only_tile(chip: Chip, tile: ProductTile) -> ProductTile:
    """Adapts one of the three tiles to a product that dequantizes its weight in the kernel."""
    if chip.has_wgmma:
        return _WGMMA_MEDIUM_TILE if tile == MEDIUM_TILE else tile
    # Without wgmma, several warps of a square tile would dequantize the same outputs.
    return MEDIUM_TILE if tile == LARGE_TILE else tile


class SplitK:
    """The float32 sums of a product's splits, which `finish` adds up into some columns of `out`."""

    def __init__(self, num_splits: int, out: Tensor, num_outputs: int) -> None:
        self.num_splits = num_splits
        self._out = out
        self._num_outputs = num_outputs
        # A single split gets an unused buffer instead of None, and so needs no kernel variant.
        shape = (num_splits, len(out), num_outputs) if num_splits > 1 else (1,)
        self.partial_sums = out.new_empty(shape, dtype=torch.float32)

    def finish(self, first_output: int) -> None:
        if self.num_splits == 1:  # The product has written to `out` itself.
            return
        num_rows, out_width = self._out.shape
        matmul.sum_splits[num_rows, cdiv(self._num_outputs, _SUMMED_OUTPUTS_PER_PROGRAM)](
            self.partial_sums,
            self._out,
            self.num_splits,
            self._num_outputs,
            first_output,
            out_width,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK=_SUMMED_OUTPUTS_PER_PROGRAM,
        )


def launch_options(
    chip: Chip, tile: ProductTile, num_threads: int, stage_bytes: int, reserved_bytes: int = 0
) -> dict[str, int]:
    """Returns a tile's options, with the deepest software pipeline that fits in shared memory."""
    # wgmma holds on to a buffer while it runs. Other chips need one buffer fewer than the stages.
    has_synchronous_mma = chip.capability is None or chip.capability < (9, 0)
    num_stages = (chip.shared_bytes - reserved_bytes) // stage_bytes + has_synchronous_mma
    return {
        "BLOCK_ROWS": tile.rows,
        "BLOCK_OUTPUTS": tile.outputs,
        "num_warps": chip.num_warps(num_threads),
        "num_stages": max(min(num_stages, tile.max_stages if chip.capability else 2), 1),
        **chip.register_limit_options(255),
    }


def quantized_launch_options(
    chip: Chip, tile: ProductTile, weight: BlockedMatrix, x_itemsize: int
) -> dict[str, int]:
    # With wgmma, each warpgroup of 128 threads takes 64 outputs. More would spill registers.
    num_threads = 2 * tile.outputs if chip.has_wgmma else tile.num_threads
    x_bytes = tile.rows * BLOCK_COLUMNS * x_itemsize
    factors = [factor for factor in weight.factors if factor is not None]
    factor_bytes = sum(each.itemsize for each in factors) * BLOCK_COLUMNS // weight.shared_columns
    stage_bytes = x_bytes + tile.outputs * (weight.data.shape[2] + factor_bytes)
    # Triton may pass a block of dequantized weights through shared memory too.
    reserved_bytes = tile.outputs * BLOCK_COLUMNS * x_itemsize
    return launch_options(chip, tile, num_threads, stage_bytes, reserved_bytes)
