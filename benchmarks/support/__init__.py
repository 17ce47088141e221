"""What the benchmarks share: starting servers, timing them fairly, and reporting figures."""
