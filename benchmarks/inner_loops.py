"""Counts the instructions in the compiled inner loops of the CPU kernels. It needs objdump.

A spill is a vector that the loop writes to the stack, or a vector operand that it reads from a
fixed place there. In an int8 loop, the float instructions are those that rescale each group's sum.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import networkx

from nanoserve.kernels.cpu.library import INSTRUCTION_SETS

# These functions have the register tiles: the microkernels, and the two products of attention.
_TILE_FUNCTION = re.compile(r"(\w+Microkernel).*::multiply<(.*?)>\(|(\w+_tile)<(.*?)>\(")
# Each pattern covers x86 and Arm.
_INTEGER_PRODUCT = re.compile(r"(\{vex\} )?vpdpbusd|vpmaddubsw|pmullw|sdot|smull")
_FLOAT_PRODUCT = re.compile(r"vfmadd|vdpbf16ps|mulps|fmla")
_RESCALING = re.compile(r"vfmadd|v?cvtdq2ps|mulps|addps|fmla|scvtf")
_JUMP = re.compile(r"(j\w+|b|b\.\w+|[ct]bn?z) .*?(\w+) <")
_ENDS_FLOW = re.compile(r"(jmp|b|br|ret)\b(?!\.)")
_SPILL = re.compile(r"(?=.*%[xyz]mm).*\(%r[sb]p\)|(ld|st)\w* q\d+, .*\[sp\b")


@dataclass(frozen=True)
class InnerLoop:
    """A loop that multiplies vectors, and has no such loop inside it."""

    function: str
    instructions: list[str]

    def count(self, pattern: re.Pattern[str]) -> int:
        return sum(bool(pattern.match(instruction)) for instruction in self.instructions)

    @property
    def num_spills(self) -> int:
        return self.count(_SPILL)

    def __str__(self) -> str:
        text = f"{self.function}: {len(self.instructions)} instructions"
        if num_products := self.count(_INTEGER_PRODUCT):
            text += f", {num_products} multiply, {self.count(_RESCALING)} rescale"
        else:
            text += f", {self.count(_FLOAT_PRODUCT)} multiply"
        return f"{text}, {self.num_spills} spill"


def read_inner_loops(library: Path, objdump: str = "objdump") -> list[InnerLoop]:
    command = [objdump, "--disassemble", "--demangle", "--no-show-raw-insn", str(library)]
    loops = []
    for listing in subprocess.check_output(command, text=True).split("\n\n"):
        title, _, body = listing.partition("\n")
        if match := _TILE_FUNCTION.search(title):
            function = "{}<{}>".format(*filter(None, match.groups()))
            lines = re.findall(r"^ *(\w+):\t(.*)", body, re.MULTILINE)
            code = {int(address, 16): " ".join(text.split()) for address, text in lines}
            loops += [InnerLoop(function, loop) for loop in _innermost(_flow_graph(code), code)]
    return sorted(loops, key=lambda loop: loop.function)


def _flow_graph(code: dict[int, str]) -> networkx.DiGraph:
    """Links each instruction's address to those that can run next."""
    graph = networkx.DiGraph()
    for address, following in pairwise([*code, 0]):
        if jump := _JUMP.match(code[address]):
            graph.add_edge(address, int(jump[2], 16))
        if not _ENDS_FLOW.match(code[address]):
            graph.add_edge(address, following)
    return graph


def _innermost(graph: networkx.DiGraph, code: dict[int, str]) -> Iterator[list[str]]:
    """A loop is a strongly connected part of the graph. Cutting its entries shows those inside."""
    for loop in networkx.strongly_connected_components(graph):
        if len(loop) == 1:
            continue
        instructions = [code[address] for address in sorted(loop)]
        if not any(_INTEGER_PRODUCT.match(i) or _FLOAT_PRODUCT.match(i) for i in instructions):
            continue
        body = graph.subgraph(loop).copy()
        entries = [address for address in loop if not loop.issuperset(graph.pred[address])]
        body.remove_edges_from(list(body.in_edges(entries or [min(loop)])))
        yield from list(_innermost(body, code)) or [instructions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", type=Path, help="default: the installed builds")
    parser.add_argument("--objdump", default="objdump", help="one for the libraries' processor")
    arguments = parser.parse_args()
    specs = [find_spec(f"nanoserve._kernels_{name}") for name in INSTRUCTION_SETS]
    installed = [Path(spec.origin) for spec in specs if spec and spec.origin]
    for library in arguments.libraries or installed:
        print(library.name)
        for loop in read_inner_loops(library, arguments.objdump):
            print(f"  {loop}")


if __name__ == "__main__":
    main()
