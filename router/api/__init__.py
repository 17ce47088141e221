"""The gRPC and HTTP front ends. Each parses its own format into a Request for the core."""
