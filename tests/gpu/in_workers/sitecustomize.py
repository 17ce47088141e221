"""With this folder and the checkout on PYTHONPATH, worker processes get the tests' stand-ins."""

import os
import sys
from importlib import import_module

if "worker" in sys.orig_argv and "--heartbeat-fd" in sys.orig_argv:
    import_module("tests.gpu.target")  # which installs a rehearsal, if this is one
    if "NCCL_DOUBLE" in os.environ:
        import_module("tests.gpu.nccl_double").install()
