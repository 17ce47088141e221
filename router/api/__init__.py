"""The gRPC and HTTP APIs. Each parses its own format into a Request, and formats the answer."""
