"""Distributed unit tests under pytest."""
