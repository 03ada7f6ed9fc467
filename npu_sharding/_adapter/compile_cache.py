"""torch.compile's caches on disk see neither our rules nor the rank, so both go into their key."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

import torch
import torch.compiler.config
import torch.distributed as dist

from . import digest
from .registry_entry import RegistryEntry

#: Our part of `torch.compiler.config.cache_key_tag`. The user may have a part too.
_OUR_TAG = re.compile(r"\|npu_sharding:\w+")
_active_entries: list[RegistryEntry] = []
_tag = ""


def specs_changed(active: Iterable[RegistryEntry], changed: Iterable[RegistryEntry]) -> None:
    """Update the cache key, and drop the graphs in memory if one may hold a changed spec.

    `active` need not list `sharded` functions, whose code the compiler reads itself.
    """
    _active_entries[:] = active
    _write_tag(_specs_tag(with_imports=False))
    if any(entry.was_traced for entry in changed) and "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def note_trace(is_balanced: bool | None) -> None:
    """Write the key for a graph with a call on DTensors. None is for an op without `sequence=`."""
    if is_balanced is None:  # the same graph means something else under the balancer
        is_balanced = _tag.endswith("_balanced")
    tag = _specs_tag(with_imports=True)
    if tag and dist.is_initialized():
        # Each rank's graph has its own offsets and sizes in it, but AOTAutograd's key has only the
        # placements. The ranks of a machine share one cache, and would load each other's graphs.
        tag += f"_rank{dist.get_rank()}"
    # Written each time, since the user may have replaced the tag meanwhile.
    _write_tag(f"{tag}_balanced" if is_balanced else tag)


def _specs_tag(with_imports: bool) -> str:
    texts = [f"{e.is_replicated} {digest.of_spec(e, with_imports)}" for e in _active_entries]
    return f"|npu_sharding:{digest.of_text(digest.of_package() + str(texts))}" if texts else ""


def _write_tag(tag: str) -> None:
    global _tag
    _tag = tag
    config = torch.compiler.config
    if not (tag and config.cache_key_tag.endswith(tag)):
        config.cache_key_tag = _OUR_TAG.sub("", config.cache_key_tag) + tag
