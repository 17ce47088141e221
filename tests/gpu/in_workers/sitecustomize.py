"""With this folder and the checkout on PYTHONPATH, worker processes get the stand-in for NCCL."""

import sys
from importlib import import_module

if "worker" in sys.orig_argv and "--heartbeat-fd" in sys.orig_argv:
    import_module("tests.gpu.nccl_double").install()
