"""What the launchers need to know of a GPU."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Chip:
    """A GPU's size and limits."""

    multiprocessors: int
    shared_bytes: int  # that one program may use
    warp_size: int = 32
    capability: tuple[int, int] | None = None  # only NVIDIA's chips have one

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":  # Triton's interpreter: small, so that tests reach every branch
            return cls(multiprocessors=4, shared_bytes=64 << 10)
        properties = torch.cuda.get_device_properties(device)
        # AMD's chips have no larger size to opt in to.
        shared = getattr(properties, "shared_memory_per_block_optin", 0) or 64 << 10
        capability = None if torch.version.hip else (properties.major, properties.minor)
        return cls(properties.multi_processor_count, shared, properties.warp_size, capability)

    def warps(self, threads: int) -> int:
        return max(threads // self.warp_size, 1)

    def allowing_registers(self, count: int) -> dict[str, int]:
        """Launch options. Left alone, NVIDIA's assembler may spill to fit one more program."""
        return {"maxnreg": count} if self.capability else {}
