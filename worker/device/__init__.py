"""The CPU or GPU that a worker runs on: its kernels, memory and copies."""
