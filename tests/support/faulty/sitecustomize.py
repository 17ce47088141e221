"""With this folder on PYTHONPATH, a worker crashes or hangs when a prompt holds certain tokens.

An epoch's first steps may have one token each, so the prompt must hold more than ten of them.
It is also slow while the file that SLOW_WHILE names exists.
"""

import os
import sys
import time
from pathlib import Path

if "worker" in sys.orig_argv and "--heartbeat-fd" in sys.orig_argv:
    from nanoserve.worker.model_runner import ModelRunner

    launch = ModelRunner.launch

    def faulty_launch(self, plan):
        if "SLOW_WHILE" in os.environ and Path(os.environ["SLOW_WHILE"]).exists():
            time.sleep(0.05)
        tokens = f" {' '.join(map(str, plan.token_ids))} "
        if " 13 13 13 13 " in tokens:
            os._exit(99)
        if " 14 14 14 14 " in tokens:
            # The marker outlives this process, so the restarted worker does not hang again.
            marker = Path(os.environ["HANG_ONCE"])
            if not marker.exists():
                marker.mkdir()
                time.sleep(1000)
        return launch(self, plan)

    ModelRunner.launch = faulty_launch
