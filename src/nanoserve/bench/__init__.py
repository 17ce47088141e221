"""The load generator of `nanoserve bench`. Its Python names are private."""
