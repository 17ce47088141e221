"""`make gpu-check`: its runner, and the parts of it that time a GPU."""
