"""Live beside torch_npu's ring attention, which takes the v3 attention ops in context parallelism.

Our handler does not see those calls. So `above_autograd` calls this.
"""

from __future__ import annotations

from .._errors import ShardingError
from . import internals, sequence_order
from .registry_entry import RegistryEntry
from .sequence_order import ForwardState, Order


def before_call(entry: RegistryEntry) -> None:
    if entry.op not in internals.ring_attention_handlers():
        return
    is_on = internals.ring_attention_is_on()
    _require_both_passes_or_neither(entry, is_on)
    if not is_on:
        _restore_our_registration(entry)


def _require_both_passes_or_neither(entry: RegistryEntry, is_on: bool) -> None:
    """The ring's backward pass reads the balancer's flag anew, and expects the statistics of its
    own forward pass. With ours, it would give wrong gradients."""
    forward = ForwardState.of(internals.current_node())
    # `current` also records the order of a forward call, for when checkpointing makes it again.
    order_has_changed = is_on and sequence_order.current() is Order.UNKNOWN
    if order_has_changed or (forward and forward.had_ring_attention != is_on):
        raise ShardingError(
            f"{entry.spec.signature.name}: context parallelism was turned on or off since the "
            "forward pass, and torch_npu's ring attention runs this op while it is on. Run both "
            "passes inside it, or both outside."
        )


def _restore_our_registration(entry: RegistryEntry) -> None:
    """To turn the ring off in torch-npu 2.11 and 2.12 removes our handler, and leaves the ring's
    strategy. Without the ring, that strategy has each rank attend to its own keys only."""
    if entry.installed is None or internals.dispatcher._custom_op_handlers.get(entry.op):
        return
    strategy = internals.strategies.get(entry.op)
    if strategy in (entry.installed.strategy, internals.ring_attention_strategy()):
        entry.installed.write(entry.op)
        internals.clear_propagator_caches()
