"""The parts of `benchmarks.architectures`, which checks every architecture against transformers."""
