"""Keep torch.compile from serving a graph that was traced under other specs or another state.

Dynamo does not see all that a plan depends on, so guards are added for that. `compile_cache` does
the same for the caches on disk.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx.experimental import proxy_tensor

from .._notation.signature import Arguments
from . import compile_cache, dtensors, internals
from .registry_entry import RegistryEntry
from .sequence_order import Order


class _GuardedState:
    @property
    def is_balanced(self) -> bool:
        return internals.balances_context()


#: A Dynamo guard reads this by its name.
guarded_state = _GuardedState()


def note_trace(entry: RegistryEntry, arguments: Arguments, order: Order | None) -> None:
    """Prepare the graph that is being traced for one call. `order` is None without `sequence=`."""
    entry.was_traced = True
    compile_cache.note_trace(None if order is None else order is Order.HEAD_TAIL)
    _add_guards(has_sequence=order is not None)
    if mode := proxy_tensor.get_proxy_mode():
        for _, _, tensor in entry.spec.signature.each_tensor(arguments):
            for size in (*tensor.shape, *dtensors.local_of(tensor).shape):
                _bind_to_graph_input(size, mode.tracer)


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
