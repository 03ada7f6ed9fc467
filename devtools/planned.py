"""Ask `explain` for the plan of one of the brute force's calls."""

from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import npu_sharding
from devtools import brute_force
from devtools.brute_force import P, R
from devtools.fake_mesh import fake_mesh


class Planned(NamedTuple):
    plan: tuple  # the brute force's rule for each mesh dim
    bytes: int  # without the slices that an empty shard borrows, which the choice does not count


def planned(call):
    with fake_mesh(*call.mesh) as mesh:
        arguments = {name: _dtensor(call, name, mesh) for name in call.placements}
        explanation = npu_sharding.explain(getattr(torch.ops.npu, call.op), **arguments)
    reported = [*explanation.inputs.values(), *explanation.outputs.values()]
    matches = [plan for plan in brute_force.plans(call) if _as_printed(plan) == reported]
    assert len(matches) == 1, f"the brute force has no such plan:\n{explanation}"
    counted = [t for t in explanation.transfers if not t.tensor.startswith("a slice of")]
    return Planned(matches[0], sum(transfer.bytes for transfer in counted))


def _dtensor(call, name, mesh):
    shape = call.shape(brute_force.OPS[call.op].inputs[name])
    dtype = torch.int32 if name in brute_force.INTEGER_INPUTS else torch.float32
    local_shape = brute_force.largest_shard(shape, call.placements[name], call.mesh)
    unsharded = {R: Replicate(), P: Partial()}
    return DTensor.from_local(
        torch.empty(local_shape, dtype=dtype),
        mesh,
        [unsharded[p] if p in unsharded else Shard(p) for p in call.placements[name]],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


def _as_printed(plan):
    """Return the placements of each input and output, as `explain` writes them."""
    by_tensor = zip(*(rule.inputs + rule.outputs for rule in plan), strict=True)
    return [[p if p in (R, P) else f"S({p})" for p in placements] for placements in by_tensor]
