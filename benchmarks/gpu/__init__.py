"""`make gpu-check`: its runner, and the benchmarks that it runs on a GPU."""
