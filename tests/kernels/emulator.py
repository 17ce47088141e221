"""Runs the C++ kernels of another processor under QEMU, behind the usual Python back end."""

import json
import struct
import subprocess
from unittest.mock import patch

import torch

from nanoserve.kernels.cpu import backend
from nanoserve.kernels.cpu.arguments import ArgumentBlock
from nanoserve.kernels.cpu.library import INSTRUCTION_SETS, KernelLibrary
from tests.support.local import ROOT, run

MEMORY_BYTES = 64 << 20
LENGTH = struct.Struct("q")


def build_server(compiler, folder):
    """Adds kernel_server and its shared memory to a folder of builds."""
    source = ROOT / "tests/kernels/kernel_server.cpp"
    run(compiler, "-std=c++17", source, "-o", folder / "kernel_server", "-ldl")
    with (folder / "memory").open("wb") as file:
        file.truncate(MEMORY_BYTES)


class EmulatedLibrary(KernelLibrary):
    """Sends each call to a kernel_server, and copies the call's tensors there and back.

    A table holds the addresses of such copies, so it is valid only for the next call.
    """

    def __init__(self, emulator, folder, build, num_threads):
        command = [*emulator, folder / "kernel_server", folder, build, str(num_threads)]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._memory_address = self._read_reply()
        self._memory = torch.from_file(f"{folder}/memory", True, MEMORY_BYTES, dtype=torch.uint8)
        self._copies = []  # The bytes of each tensor of the current call, and their shared copy.
        self._num_used_bytes = 0
        self._kernels = {}
        self._recorded_calls = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def as_kernels(self, name):
        with patch.object(backend, "KernelLibrary", lambda *_: self):
            return backend.CpuKernels(name, num_threads=0)

    def supported_builds(self):
        return [name for name in INSTRUCTION_SETS if self._ask(b"?" + name.encode())]

    def _find_kernel(self, name):
        address, fields = self._ask(b"=" + name.encode())
        return address, ArgumentBlock(name, fields, self._share)

    def _share(self, tensor):
        start = self._num_used_bytes
        self._num_used_bytes += tensor.nbytes // 64 * 64 + 64
        own = tensor.view(-1).view(torch.uint8)
        shared = self._memory[start : start + len(own)].copy_(own)
        self._copies.append((own, shared))
        return self._memory_address + start

    def run(self, calls):
        assert self._ask(b"!" + calls) == 0
        for own, shared in self._copies:
            own.copy_(shared)
        self._copies.clear()
        self._num_used_bytes = 0

    def _ask(self, request):
        self._server.stdin.write(LENGTH.pack(len(request)) + request)
        self._server.stdin.flush()
        return self._read_reply()

    def _read_reply(self):
        header = self._server.stdout.read(LENGTH.size)
        assert header, f"the emulator exited with {self._server.wait()}"
        [length] = LENGTH.unpack(header)
        return json.loads(self._server.stdout.read(length))
