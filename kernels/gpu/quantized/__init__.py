"""Linear layers and embeddings with quantized weights."""
