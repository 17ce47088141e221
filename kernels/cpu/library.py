"""Loads the compiled C++ kernels through ctypes, and runs or records calls to them."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from nanoserve.kernels.interface import RankLostError

INSTRUCTION_SETS = ("avx512_bf16", "avx512", "avx2", "portable")  # The fastest comes first.
# These are the values of DType in simd.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}

# These are sizeof(KernelCall) and the values of Status in library.cpp.
_CALL_BYTES = 128
_STATUS_OUT_OF_MEMORY = 1
_STATUS_RANK_LOST = 2

KernelArgument = Tensor | int | float | None


def usable_instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor supports, fastest first."""
    portable = _load("portable")
    if portable is None:
        return []
    supported = [name for name in INSTRUCTION_SETS if portable.processor_supports(name.encode())]
    return [name for name in supported if _load(name) is not None]


@cache
def _load(instruction_set: str) -> ctypes.CDLL | None:
    """Returns the shared library for an instruction set, or None if it was not built."""
    spec = find_spec(f"nanoserve._kernels_{instruction_set}")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.processor_supports.restype = ctypes.c_bool
    library.pool_create.restype = ctypes.c_void_p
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
        self._recorded_calls: bytearray | None = None
        destroy_pool = weakref.finalize(self, library.pool_destroy, self._pool)
        # The pool must survive the interpreter's exit, when a daemon thread may still use it.
        destroy_pool.atexit = False

    def call(self, kernel: str, *arguments: KernelArgument) -> None:
        """Runs the named kernel, or appends the call to the current recording.

        A tensor is passed as a pointer, None as null, an int as int64, and a float as double.
        """
        address = ctypes.c_void_p.from_buffer(getattr(self._library, kernel)).value
        values = [
            argument.data_ptr() if isinstance(argument, Tensor) else argument or 0
            for argument in arguments
        ]
        layout = "".join("d" if isinstance(argument, float) else "q" for argument in arguments)
        packed_call = struct.pack(f"q{layout}", address, *values).ljust(_CALL_BYTES, b"\0")
        if self._recorded_calls is None:
            self._run(packed_call)
        else:
            self._recorded_calls += packed_call

    @contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        """Records the calls that are made inside the `with` block, without running them.

        Yields a function that runs all of them in one native call, with no Python in between.
        """
        calls = bytearray()
        self._recorded_calls = calls
        try:
            yield lambda: self._run(bytes(calls))
        finally:
            self._recorded_calls = None

    def _run(self, calls: bytes) -> None:
        with self._pool_lock:
            status = self._library.run_calls(self._pool, calls, len(calls) // _CALL_BYTES)
        if status == _STATUS_OUT_OF_MEMORY:
            raise MemoryError("the kernels could not allocate their scratch space")
        if status == _STATUS_RANK_LOST:
            raise RankLostError("another rank has left")
