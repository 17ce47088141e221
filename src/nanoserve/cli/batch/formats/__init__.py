"""The formats of a batch's input. Each implements `InputFormat`, and is listed in registry.py."""
