"""The properties of a GPU that decide the kernels' tile sizes and grids."""

from dataclasses import dataclass

import torch

MIN_TILE = 16  # A matrix instruction needs at least this many rows and columns.
_DEFAULT_SHARED_BYTES = 64 << 10


def pad_to_tile(size: int) -> int:
    """Rounds up to a power of two that a matrix instruction accepts."""
    return max(MIN_TILE, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Chip:
    """A GPU's size and limits. Tests make one up, to plan launches for a GPU that is absent."""

    multiprocessors: int
    shared_bytes: int  # The shared memory that one program may use.
    warp_size: int = 32
    capability: tuple[int, int] | None = None  # The compute capability. Only NVIDIA GPUs have one.

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":
            # Triton's interpreter gets a small GPU, so that small tests reach every branch.
            return cls(multiprocessors=4, shared_bytes=_DEFAULT_SHARED_BYTES)
        properties = torch.cuda.get_device_properties(device)
        # AMD GPUs have no larger size to opt in to.
        opt_in_bytes = getattr(properties, "shared_memory_per_block_optin", 0)
        return cls(
            multiprocessors=properties.multi_processor_count,
            shared_bytes=opt_in_bytes or _DEFAULT_SHARED_BYTES,
            warp_size=properties.warp_size,
            capability=None if torch.version.hip else (properties.major, properties.minor),
        )

    @property
    def has_fp8(self) -> bool:
        """Whether the chip computes in float8_e4m3fn. gfx942's FP8 is another format, fnuz."""
        return self.capability is not None and self.capability >= (8, 9)

    @property
    def has_wgmma(self) -> bool:
        """Whether the chip has Hopper's asynchronous matrix instruction."""
        return self.capability is not None and self.capability[0] == 9

    def num_warps(self, num_threads: int) -> int:
        return max(num_threads // self.warp_size, 1)

    def register_limit_options(self, num_registers: int) -> dict[str, int]:
        """Returns the launch options that let each thread use `num_registers` registers.

        Without them, NVIDIA's assembler may spill registers to fit one more program.
        """
        return {"maxnreg": num_registers} if self.capability else {}
