"""Runs requests on the schedulers: it picks a replica for each, and another after a failure.

A replica is one scheduler with its workers.
"""
