"""The scheduler decides what runs in each step, and owns the KV blocks. It has no tensors or text.

Start at engine.py, whose loop asks planner.py for a step and has scheduler.py commit the result.
"""
