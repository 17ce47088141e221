"""The work behind `nanoserve quantize`. Serving does not use it."""
