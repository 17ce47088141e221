"""The router's ports: their connections, the limits on those, and TLS."""
