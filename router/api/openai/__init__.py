"""The JSON of OpenAI's API, with vLLM's additions. The HTTP routes and batch files use it."""
