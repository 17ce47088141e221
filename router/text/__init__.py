"""Text to token ids and back. It opens no sockets, so `LLM` uses it too."""
