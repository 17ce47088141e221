"""Loads the compiled C++ kernels through ctypes, and runs or records calls to them."""

import ctypes
import json
import struct
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

from torch import Tensor

from nanoserve.kernels.cpu.arguments import ArgumentBlock, Arguments
from nanoserve.kernels.interface import RankLostError

# The builds of CMakeLists.txt. The fastest comes first.
INSTRUCTION_SETS = ("avx512_bf16", "avx512", "avx_vnni", "avx2", "neon_dotprod", "portable")

# These are CallHeader and the values of Status in library.cpp.
_CALL_HEADER = struct.Struct("Qii")
_STATUS_OUT_OF_MEMORY = 1
_STATUS_RANK_LOST = 2
_STATUS_WRONG_BLOCK_SIZE = 3


def usable_instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor supports, fastest first."""
    portable = _load("portable")
    if portable is None:
        return []
    portable.processor_supports.restype = ctypes.c_bool
    supported = [name for name in INSTRUCTION_SETS if portable.processor_supports(name.encode())]
    return [name for name in supported if _load(name) is not None]


@cache
def _load(instruction_set: str) -> ctypes.CDLL | None:
    """Returns the shared library for an instruction set, or None if it was not built."""
    spec = find_spec(f"nanoserve._kernels_{instruction_set}")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.pool_create.restype = ctypes.c_void_p
    library.pool_reset_max_tasks.restype = ctypes.c_int64
    library.describe_arguments.restype = ctypes.c_char_p
    library.run_calls.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
    return library


class KernelLibrary:
    """The C++ kernels for one instruction set, with a thread pool of their own."""

    def __init__(self, instruction_set: str, num_threads: int, helper_cpus: Sequence[int]) -> None:
        library = _load(instruction_set)
        if library is None or instruction_set not in usable_instruction_sets():
            raise ValueError(f"the {instruction_set} kernels cannot run here")
        self._library = library
        self._pool = ctypes.c_void_p(library.pool_create(num_threads))
        for helper, cpu in enumerate(helper_cpus):
            library.pool_pin_helper(self._pool, helper, cpu)
        self._pool_lock = threading.Lock()  # The pool runs one kernel at a time.
        self._kernels: dict[str, tuple[int, ArgumentBlock]] = {}  # Each one's address and block.
        self._recorded_calls: list[bytes] | None = None
        destroy_pool = weakref.finalize(self, library.pool_destroy, self._pool)
        # The pool must survive the interpreter's exit, when a daemon thread may still use it.
        destroy_pool.atexit = False

    def call(self, kernel: str, /, **arguments: object) -> None:
        """Runs the named kernel, or appends the call to the current recording.

        The keywords are the fields of the kernel's C++ struct.
        """
        address, block = self._get_kernel(kernel)
        packed = block.pack(arguments)
        header = _CALL_HEADER.pack(address, block.num_bytes, len(packed) - block.num_bytes)
        if self._recorded_calls is None:
            self.run(header + packed)
        else:
            self._recorded_calls.append(header + packed)

    def pack_table(self, kernel: str, field: str, items: Iterable[Arguments]) -> Tensor:
        """Packs the blocks of a kernel's Table (arguments.h) once, for any number of calls."""
        _, block = self._get_kernel(kernel)
        return block.pack_table(field, items)

    @contextmanager
    def recording(self) -> Iterator[list[bytes]]:
        """Collects the calls that are made inside the `with` block, without running them."""
        calls: list[bytes] = []
        self._recorded_calls = calls
        try:
            yield calls
        finally:
            self._recorded_calls = None

    def reset_max_tasks(self) -> int:
        """Returns the most tasks that one parallel loop has had since this was last called."""
        with self._pool_lock:
            return int(self._library.pool_reset_max_tasks(self._pool))

    def prefers_winograd(self) -> bool:
        """Whether this processor multiplies float32 faster with matmul/winograd_microkernel.h."""
        self._library.prefers_winograd.restype = ctypes.c_bool
        return bool(self._library.prefers_winograd())

    def _get_kernel(self, name: str) -> tuple[int, ArgumentBlock]:
        if name not in self._kernels:
            self._kernels[name] = self._find_kernel(name)
        return self._kernels[name]

    def _find_kernel(self, name: str) -> tuple[int, ArgumentBlock]:
        get_kernel = getattr(self._library, f"kernel_{name}")
        get_kernel.restype = ctypes.c_void_p
        address = get_kernel()
        fields = json.loads(self._library.describe_arguments(ctypes.c_void_p(address)))
        return address, ArgumentBlock(name, fields, Tensor.data_ptr)

    def run(self, calls: bytes) -> None:
        """Runs packed kernel calls that lie end to end, without returning to Python in between."""
        with self._pool_lock:
            status = self._library.run_calls(self._pool, calls, len(calls))
        if status == _STATUS_OUT_OF_MEMORY:
            raise MemoryError("the kernels could not allocate their scratch space")
        if status == _STATUS_RANK_LOST:
            raise RankLostError("another rank has left")
        if status == _STATUS_WRONG_BLOCK_SIZE:
            raise TypeError("a kernel's arguments do not have the size of its struct")
