"""Every setting, declared once. Each is a keyword argument, a --flag and a NANOSERVE_* variable."""
