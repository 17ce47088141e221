"""Lets a program import the stubs that it has generated from our protos.

protoc puts them in a folder nanoserve/v1, and they import each other as `nanoserve.v1`. The
installed package would hide that folder, so this module stands in for it.
"""

import sys
from pathlib import Path

# A module that has a __path__ is a package, whose submodules are looked for in those folders.
__path__ = [str(Path(entry, "nanoserve", "v1").absolute()) for entry in sys.path]
