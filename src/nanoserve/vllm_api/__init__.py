"""The types and habits of vLLM's offline API, which `LLM` takes and returns besides our own."""
