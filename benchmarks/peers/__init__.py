"""The peers: other inference engines, which `throughput` and `latency` compare nanoserve with.

Each is installed in an environment of its own, and is called through OpenAI's HTTP API. The
`serve_*` modules and `minimal_server` run in those environments, so they cannot import nanoserve.
"""
