"""Expert parallelism: send tokens to the ranks of their experts, and bring the sums back.

A token crosses to a rank once, however many of its experts live there. See docs/moe.md.
"""

from ._dispatch import Route, combine, dispatch

__all__ = ["Route", "combine", "dispatch"]
