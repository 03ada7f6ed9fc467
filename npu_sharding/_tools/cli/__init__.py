"""The command line: `npu-sharding`, or `python -m npu_sharding`."""

from .commands import main

__all__ = ["main"]
