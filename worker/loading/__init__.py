"""Reads a checkpoint: its config, tokenizer and tensors, and LoRA adapters."""
