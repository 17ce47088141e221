"""`nanoserve batch`: answers a file of requests, and can resume or mend an earlier run."""
