"""The shared memory that all_reduce.cpp uses to sum tensors over the ranks of one host."""

import fcntl
import mmap
import os
from pathlib import Path

import torch

_MAILBOX_BYTES = 64 + 2 * 4 * 2**15  # This is sizeof(Mailbox) in all_reduce.cpp.


class AllReduceMemory:
    """A memory-mapped file with a mailbox for each rank, where it publishes its part of a sum.

    Each rank also locks the byte of the file at its own index. The system releases the lock when
    the rank closes the file or dies, which tells the other ranks to stop waiting for it.
    """

    def __init__(self, path: Path, rank: int, world_size: int) -> None:
        """Rank 0 creates the file, and the other ranks then open it. Raises OSError on failure."""
        self.rank = rank
        self.world_size = world_size
        num_bytes = world_size * _MAILBOX_BYTES
        flags = os.O_RDWR | os.O_NOFOLLOW
        if rank == 0:
            flags |= os.O_CREAT | os.O_EXCL
        self.fd = os.open(path, flags, 0o600)
        try:
            if rank == 0:
                # Writing the bytes makes a full file system an error here, and not a SIGBUS later.
                os.write(self.fd, bytes(num_bytes))
            memory = mmap.mmap(self.fd, num_bytes)
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        except (OSError, ValueError) as error:
            os.close(self.fd)
            raise OSError(f"cannot share {path}: {error}") from error
        self.mailboxes = torch.frombuffer(memory, dtype=torch.uint8)

    def close(self) -> None:
        """Releases the lock, so that any rank that waits for this one raises RankLostError."""
        os.close(self.fd)
