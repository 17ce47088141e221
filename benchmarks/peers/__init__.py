"""Other engines, each in an environment of its own, behind OpenAI's HTTP API."""
