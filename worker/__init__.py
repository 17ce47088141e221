"""Runs the model. Each rank is one worker process, and holds a shard of its stage's layers."""
