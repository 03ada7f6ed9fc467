"""Plans for a kernel that runs a collective itself, such as an all-gather before a matmul.

Only the rules marked `fused` apply on the mesh dims of its communicator, and only the others on
the rest. The tensor that it gathers or scatters is then sharded along one more dim than the named
dims' sizes say, which `GlobalCall.kernel_shape` accounts for.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._errors import ShardingError
from .._notation.sizes import guard_or_false
from .call import GlobalCall
from .redistribution import Transfer, all_reduce_bytes

if TYPE_CHECKING:
    from .plan import Plan


def _row_multiples(call: GlobalCall) -> Iterator[tuple[str, int]]:
    """Yield each dim that the kernel gathers or scatters, and what its size must divide by."""
    if call.group_size == 1:
        return
    for slot in call.expanded.inputs + call.expanded.outputs:
        collective, axis = slot.operand.collective, slot.fused_axis
        if collective and axis is not None:
            yield collective.dim, call.group_size * slot.blocks[axis]


def require_fitting_ranks(call: GlobalCall) -> None:
    """Raise unless the call counts the communicator's ranks, and its rows divide among them."""
    collective = call.expanded.checked.collective
    if collective and collective.size and call.arguments[collective.size] != call.group_size:
        raise ShardingError(
            f"{call.signature.name}: '{collective.size}' is {call.arguments[collective.size]}, and "
            f"the kernel's mesh dim has {call.group_size} ranks. Pass that number."
        )
    for dim, multiple in _row_multiples(call):
        size = call.binding.sizes[dim]
        if not guard_or_false(size % multiple == 0):
            raise ShardingError(
                f"{call.signature.name}: '{dim}' has size {size}, and the kernel needs equal "
                f"shards of it on its {call.group_size} ranks. Pad it to a multiple of {multiple}."
            )


def why_invalid(plan: Plan) -> str | None:
    call = plan.call
    for dim in plan.splits:
        if plan.has_empty_shard(dim):
            return f"every rank must run the kernel, and one would have an empty shard of '{dim}'"
    for dim, multiple in _row_multiples(call):
        first = min(mesh_dim for mesh_dim in call.group_mesh_dims if call.mesh[mesh_dim] > 1)
        for mesh_dim in plan.splits.get(dim, ()):
            # The kernel joins the shards of its ranks, so those must be neighbours.
            if mesh_dim > first or plan.split_factors[dim, mesh_dim] != 1:
                return f"the kernel's shards of '{dim}' must lie within those of other mesh dims"
        if not all(guard_or_false(size % multiple == 0) for size in plan.shard_sizes(dim)):
            return f"a shard of '{dim}' would not divide by {multiple}"
    return None


def transfers(plan: Plan) -> list[Transfer]:
    """Return the kernel's own collectives. One over several mesh dims counts for the last."""
    call, found = plan.call, []
    ranks, sizes = call.group_size, plan.local_sizes()
    slots = call.expanded.inputs + call.expanded.outputs
    tensors = [[info] for info in call.inputs] + call.outputs
    for slot, infos in zip(slots, tensors, strict=True):
        collective = slot.operand.collective
        if collective is None or ranks == 1 or not infos:
            continue
        size = math.prod(call.kernel_shape(slot, slot.shape(sizes))) * infos[0].dtype.itemsize
        sent = (ranks - 1) * size if collective.dim else all_reduce_bytes(size, ranks)
        kind = collective.kind.replace("_", "-")
        found.append(Transfer(slot.name, kind, call.group_mesh_dims[-1], sent))
    return found
