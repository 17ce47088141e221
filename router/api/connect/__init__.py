"""Serves the inference service of the public proto over Connect and gRPC-Web, on the HTTP port.

The Connect project's library speaks the two protocols. The methods are those that gRPC runs.
"""
