"""Runs an architecture that has no family here with transformers' own modules.

skeleton.py builds the model without weights, and config.py describes it to the worker. model.py
fills it: our linear, expert and attention kernels take the place of transformers', and the rest
of its modules stay as they are. checks.py then refuses a model that this would run wrongly.
"""
