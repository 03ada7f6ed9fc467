"""Keep torch.compile from serving a graph that was traced under other specs or another state.

Its on-disk caches see neither our rules nor the rank, so both go into their key. Dynamo does not
see all that a plan depends on, so guards are added for that.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
import torch.compiler.config
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.fx.experimental import proxy_tensor

from .._notation.signature import Arguments
from . import digest, dtensors, internals
from .registry_entry import RegistryEntry
from .sequence_order import Order

#: Our part of `torch.compiler.config.cache_key_tag`. The user may have a part too.
_OUR_TAG = re.compile(r"\|npu_sharding:\w+")
_active_entries: list[RegistryEntry] = []
_tag = ""


class _GuardedState:
    @property
    def is_balanced(self) -> bool:
        return internals.balances_context()


#: A Dynamo guard reads this by its name.
guarded_state = _GuardedState()


def specs_changed(active: Iterable[RegistryEntry], changed: Iterable[RegistryEntry]) -> None:
    """Update the cache key, and drop the graphs in memory if one may hold a changed spec.

    `active` need not list `sharded` functions, whose code the compiler reads itself.
    """
    _active_entries[:] = active
    _write_tag(_specs_tag(with_imports=False))
    if any(entry.was_traced for entry in changed) and "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def note_trace(entry: RegistryEntry, arguments: Arguments, order: Order | None) -> None:
    """Prepare the graph that is being traced for one call. `order` is None without `sequence=`."""
    entry.was_traced = True
    # The same graph means something else under the balancer.
    is_balanced = _tag.endswith("_balanced") if order is None else order is Order.HEAD_TAIL
    tag = _specs_tag(with_imports=True)
    if tag and dist.is_initialized():
        # Each rank's graph has its own offsets and sizes in it, but AOTAutograd's key has only the
        # placements. The ranks of a machine share one cache, and would load each other's graphs.
        tag += f"_rank{dist.get_rank()}"
    # Written each time, since the user may have replaced the tag meanwhile.
    _write_tag(f"{tag}_balanced" if is_balanced else tag)
    _add_guards(has_sequence=order is not None)
    if mode := proxy_tensor.get_proxy_mode():
        for _, _, tensor in entry.spec.signature.each_tensor(arguments):
            for size in (*tensor.shape, *dtensors.local_of(tensor).shape):
                _bind_to_graph_input(size, mode.tracer)


def _specs_tag(with_imports: bool) -> str:
    texts = [f"{e.is_replicated} {digest.of_spec(e, with_imports)}" for e in _active_entries]
    return f"|npu_sharding:{digest.of_text(digest.of_package() + str(texts))}" if texts else ""


def _write_tag(tag: str) -> None:
    global _tag
    _tag = tag
    config = torch.compiler.config
    if not (tag and config.cache_key_tag.endswith(tag)):
        config.cache_key_tag = _OUR_TAG.sub("", config.cache_key_tag) + tag


def _bind_to_graph_input(size: int | torch.SymInt, tracer: Any) -> None:
    """Give this `SymInt` object its own entry in the tracer, before any arithmetic on it.

    The tracer looks an unknown `SymInt` up by its symbol. `1 * size` has the same symbol and would
    take that entry over, so that the graph defined the size by itself.
    """
    if isinstance(size, torch.SymInt) and (slot := proxy_tensor.get_proxy_slot(size, tracer, None)):
        proxy_tensor.set_proxy_slot(size, tracer, slot)


def _add_guards(has_sequence: bool) -> None:
    """Add guards to the graph that Dynamo is tracing, if there is one."""
    if (dynamo := internals.dynamo_in_progress()) is None:
        return

    def guard_value(root: Any, attributes: str, index: int | None = None) -> None:
        source = reduce(dynamo.AttrSource, attributes.split("."), root)
        if index is not None:
            source = dynamo.GetItemSource(source, index)
        dynamo.install_guard(source.make_guard(dynamo.GuardBuilder.EQUALS_MATCH))

    if has_sequence:
        guard_value(dynamo.translator.import_source(__name__), "guarded_state.is_balanced")
    # torch guards the size of a shard, and not of the whole. But 5 and 6 rows both give the first
    # of 3 ranks 2, and a plan has the global sizes in it.
    for tracked in dynamo.translator.output.tracked_fakes:
        if isinstance(tensor := tracked.fake, DTensor):
            for dim in {p.dim for p in tensor.placements if hasattr(p, "dim")}:
                if isinstance(tensor.shape[dim], int):
                    guard_value(tracked.source, "_spec.tensor_meta.shape", dim)
