"""What `npu_sharding.testing` is made of: the ranks of a test run, and the comparison."""
