"""What the benchmark measures. Each module has the cases of one table; `throughput` is the main."""
