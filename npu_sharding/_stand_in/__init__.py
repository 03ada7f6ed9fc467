"""Run a trainer's NPU code on a machine with no NPU. See docs/chips.md.

This file imports nothing: the launcher must start where `import torch` fails.
"""
