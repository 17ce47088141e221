"""What two or more services need.

Imports run one way: telemetry > cluster > (api, config) > errors.
"""
