"""The JSON of OpenAI's API, with vLLM's additions; for the HTTP front and for batch files."""
