"""Reads GGUF, llama.cpp's file format, and undoes what its converter did to the model."""
