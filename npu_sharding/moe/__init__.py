"""Expert parallelism: send tokens to the ranks of their experts, and bring the sums back.

A token is sent to a rank once, however many of its experts that rank holds. See docs/moe.md.
"""

from ._dispatch import Route, combine, dispatch

__all__ = ["Route", "combine", "dispatch"]
