"""Runs the model. Each rank is one process, which holds one shard of its stage's layers.

A step goes through model_runner, drafter, forward, step_inputs and then the sampling package.
"""
