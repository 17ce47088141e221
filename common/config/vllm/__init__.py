"""vLLM's flags and keywords. `options.py` has the table of them all."""
