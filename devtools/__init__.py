"""What the tests, the benchmarks and the generated docs share. It is not installed."""
