"""What `npu_sharding.debug` turns on: the accuracy watch, its files, and the traffic hooks."""
